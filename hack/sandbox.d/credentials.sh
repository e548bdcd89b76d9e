# shellcheck shell=bash
# The cluster's certificate authority, and the certificates and kubeconfigs that it signs.

new_key() { openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$DIR/pki/$1.key"; }

create_certificate() { # NAME SUBJECT ALTERNATIVE-NAMES
  local file=$DIR/pki/$1
  new_key "$1"
  openssl req -new -key "$file.key" -subj "$2" |
    openssl x509 -req -days 365 -CA "$DIR/pki/ca.crt" -CAkey "$DIR/pki/ca.key" -set_serial "0x$(openssl rand -hex 8)" \
      -extfile <(echo "subjectAltName=$3") -out "$file.crt" 2>>"$DIR/logs/openssl.log"
}

create_kubeconfig() { # NAME SUBJECT ADDRESS
  local file=$DIR/pki/$1
  create_certificate "$1" "$2" "IP:$3"
  cat >"$file.conf" <<END
apiVersion: v1
kind: Config
current-context: sandbox
contexts: [{name: sandbox, context: {cluster: sandbox, user: $1}}]
clusters: [{name: sandbox, cluster: {server: "https://$CONTROL_ADDRESS:6443", certificate-authority: $DIR/pki/ca.crt}}]
users: [{name: $1, user: {client-certificate: $file.crt, client-key: $file.key}}]
END
  chmod 600 "$file.conf"
}

create_cluster_credentials() {
  new_key ca
  openssl req -x509 -days 365 -key "$DIR/pki/ca.key" -subj /CN=jobcache-sandbox -out "$DIR/pki/ca.crt"
  new_key tokens
  openssl pkey -in "$DIR/pki/tokens.key" -pubout -out "$DIR/pki/tokens.pub"
  create_certificate apiserver /CN=apiserver "IP:$CONTROL_ADDRESS,IP:10.96.0.1,DNS:kubernetes.default.svc"
  create_kubeconfig admin /O=system:masters/CN=admin "$CONTROL_ADDRESS"
}
