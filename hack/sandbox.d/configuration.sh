# shellcheck shell=bash
# The configuration files of a node's containerd, kubelet and kube-proxy.

# write_configuration takes the last two directories as the node sees them.
write_configuration() { # NODE OUTPUT-DIRECTORY CNI-PLUGINS CNI-CONFIGURATION
  local node=$1 output=$2 vm=false driver=cgroupfs
  ! is_vm "$node" || vm=true driver=systemd
  mkdir -p "$output/cni"
  # Pods are routed, not bridged, so Services work without the machine-wide br_netfilter module.
  cat >"$output/cni/pods.conflist" <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp",
 "ipam": {"type": "host-local", "subnet": "$(pod_subnet "$node")", "dataDir": "/run/cni-addresses", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  cat >"$output/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/busybox:local"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
enable_selinux = $vm
cni = { bin_dir = "$3", conf_dir = "$4" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = $vm }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.no-submounts]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = $vm, BinaryName = "$DIR/scripts/runc-no-submounts" }
END
  cat >"$output/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $DIR/pki/ca.crt}}
tlsCertFile: $DIR/pki/$node.crt
tlsPrivateKeyFile: $DIR/pki/$node.key
clusterDNS: [$CONTROL_ADDRESS]
clusterDomain: cluster.local
resolvConf: ""
cgroupDriver: $driver
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
volumePluginDir: /var/lib/kubelet/volume-plugins
maxPods: 250
kubeAPIQPS: 500
kubeAPIBurst: 1000
eventRecordQPS: 500
eventBurst: 1000
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
END
  cat >"$output/kube-proxy.yaml" <<END
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $KUBECONFIG}
mode: iptables
clusterCIDR: 10.78.0.0/16
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
END
}
