package csi

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/jobcache/jobcache/agent/mount"
	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/version"
)

// specVersion is the version of CSI that we speak.
const specVersion = "1.0.0"

// Server serves kubelet.
type Server struct {
	NodeName   string
	KubeletDir string
	Localizer  Localizer
	// Registered is called once, when kubelet first knows the driver.
	Registered func()

	once sync.Once
}

// CheckKubeletDir fails unless dir is the root of the kubelet that runs the pod with this UID.
func CheckKubeletDir(dir, podUID string) error {
	if _, err := os.Stat(filepath.Join(dir, "pods", podUID)); err != nil {
		return fmt.Errorf("the chart's kubeletDir, %s, is not this node's kubelet directory; "+
			"set kubeletDir to kubelet's --root-dir: %w", dir, err)
	}
	return nil
}

// CheckRuntime fails if the runtime of the pod with this UID binds kubelet's directory without the mounts inside it.
// The agent would then not see its earlier mounts, and other pods of that runtime would not see their items.
func CheckRuntime(kubeletDir, podUID string) error {
	token := filepath.Join(kubeletDir, "pods", podUID, "volumes/kubernetes.io~projected/token") // always a tmpfs
	if mounted, err := mount.Attached(token); mounted || err != nil {
		return err
	}
	return errors.New("the agent's runtime leaves out the mounts inside a volume, as Kata does; " +
		"set the chart's runtimes.agentClass to a RuntimeClass with runc or crun")
}

// socket is where kubelet finds the driver.
func (s *Server) socket() string {
	return filepath.Join(s.KubeletDir, "plugins_registry", v1alpha1.DriverName+".sock")
}

// Run serves until ctx ends. Running calls are then cancelled, and kubelet repeats them to the next agent.
func (s *Server) Run(ctx context.Context) error {
	if err := os.Remove(s.socket()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	listener, err := net.Listen("unix", s.socket())
	if err != nil {
		return err
	}
	if err := os.Chmod(s.socket(), 0o600); err != nil {
		return errors.Join(err, listener.Close())
	}
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	registration.RegisterRegistrationServer(server, registrar{Server: s})
	spec.RegisterIdentityServer(server, identity{})
	spec.RegisterNodeServer(server, node{Server: s})
	stopped := make(chan struct{})
	stop := context.AfterFunc(ctx, func() { server.Stop(); close(stopped) })
	err = server.Serve(listener)
	if !stop() {
		<-stopped
		return nil
	}
	return err
}

type registrar struct {
	registration.UnimplementedRegistrationServer
	*Server
}

func (r registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type: registration.CSIPlugin, Name: v1alpha1.DriverName, Endpoint: r.socket(),
		SupportedVersions: []string{specVersion},
	}, nil
}

func (r registrar) NotifyRegistrationStatus(
	ctx context.Context, status *registration.RegistrationStatus,
) (*registration.RegistrationStatusResponse, error) {
	if status.GetPluginRegistered() {
		log.FromContext(ctx).Info("Registered with kubelet")
		r.once.Do(r.Registered)
	} else {
		log.FromContext(ctx).Error(errors.New(status.GetError()), "kubelet did not register the driver, and will try again")
	}
	return &registration.RegistrationStatusResponse{}, nil
}

type identity struct {
	spec.UnimplementedIdentityServer
}

func (identity) GetPluginInfo(context.Context, *spec.GetPluginInfoRequest) (*spec.GetPluginInfoResponse, error) {
	return &spec.GetPluginInfoResponse{Name: v1alpha1.DriverName, VendorVersion: version.String()}, nil
}

func (identity) GetPluginCapabilities(context.Context, *spec.GetPluginCapabilitiesRequest) (*spec.GetPluginCapabilitiesResponse, error) {
	return &spec.GetPluginCapabilitiesResponse{}, nil
}

func (identity) Probe(context.Context, *spec.ProbeRequest) (*spec.ProbeResponse, error) {
	return &spec.ProbeResponse{}, nil
}
