//go:build dist

// Package dist uses each part of what `make dist` has written, as its users would.
package dist

import (
	"debug/elf"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/registry"
	"github.com/jobcache/jobcache/test/sandbox"
)

// version is the one that `make test-dist` gives.
const version = "1.2.3-test"

var (
	release = sandbox.RepositoryPath("dist/release")
	index   = "oci-archive:" + filepath.Join(release, "jobcache-"+version+".oci.tar")
	plugin  = fmt.Sprintf("kubectl-jobcache-%s-linux-%s", version, runtime.GOARCH)
)

// shell runs a script in the release's directory, with args as $1 and on.
func shell(t *testing.T, script string, args ...string) string {
	t.Helper()
	output, err := sandbox.Run("bash", append([]string{"-eo", "pipefail", "-c", `cd "$0"; ` + script, release}, args...)...)
	require.NoError(t, err)
	return output
}

// unpack returns a directory with the files of one architecture's image.
func unpack(t *testing.T, architecture string) string {
	dir := t.TempDir()
	shell(t, `skopeo --insecure-policy --override-arch "$2" copy --quiet "$1" "dir:$3/image"; mkdir "$3/root"
		tar -xf "$3/image/$(jq -r '.layers[0].digest[7:]' "$3/image/manifest.json")" -C "$3/root"`, index, architecture, dir)
	return filepath.Join(dir, "root")
}

func TestEveryFileHasAChecksum(t *testing.T) {
	assert.Equal(t, shell(t, "ls | grep -vx SHA256SUMS"), shell(t, "sha256sum --check SHA256SUMS | sed 's/: OK$//'"))
}

func TestTheIndexReachesARegistryWithBothArchitectures(t *testing.T) {
	pushed := "docker://" + registry.Start(t, registry.Options{Anonymous: true, PlainHTTP: true}).Address + "/jobcache:" + version
	var got ocispec.Index
	require.NoError(t, json.Unmarshal([]byte(shell(t,
		`skopeo --insecure-policy copy --quiet --all --dest-tls-verify=false "$1" "$2"; skopeo inspect --raw --tls-verify=false "$2"`, index, pushed)), &got))
	assert.Equal(t, version, got.Annotations[ocispec.AnnotationVersion])
	require.Len(t, got.Manifests, 2)
	for _, manifest := range got.Manifests {
		architecture := manifest.Platform.Architecture
		binary, err := elf.Open(unpack(t, architecture) + "/usr/bin/jobcache")
		require.NoError(t, err)
		assert.Equal(t, map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[architecture], binary.Machine)
		require.NoError(t, binary.Close())
	}
}

func TestSBOMsListTheModulesAndLibraries(t *testing.T) {
	for name, packages := range map[string][]string{
		"jobcache-" + version + "-linux-amd64": {"stdlib", "github.com/hanwen/go-fuse/v2", "libc6", "libisal2", "ca-certificates"},
		"jobcache-" + version + "-linux-arm64": {"stdlib", "github.com/hanwen/go-fuse/v2", "libc6", "libisal2", "ca-certificates"},
		plugin:                                 {"stdlib", "k8s.io/client-go"},
	} {
		listed := shell(t, `jq -r '.packages[] | "\n\(.name) \(.versionInfo)"' "$1.spdx.json"`, name)
		for _, listing := range append(packages, name+" "+version) {
			assert.Contains(t, listed, "\n"+listing, name)
		}
	}
}

// installPlugin has krew install it, and returns its path.
func installPlugin(t *testing.T) string {
	root := t.TempDir()
	// krew insists on a copy of its public index, so it gets an empty one.
	shell(t, `git init --quiet "$1/index/default"; mkdir "$1/receipts"
		KREW_ROOT=$1 KREW_NO_UPGRADE_CHECK=1 krew install --manifest jobcache.yaml --archive "$2.tar.gz"`, root, plugin)
	return filepath.Join(root, "bin/kubectl-jobcache")
}

func TestKrewInstallsThePlugin(t *testing.T) {
	assert.Equal(t, "kubectl jobcache version "+version+"\n", shell(t, `"$1" --version`, installPlugin(t)))
}

func TestGoInstallWorksInAClone(t *testing.T) {
	assert.Equal(t, "kubectl jobcache version "+version+"\n", shell(t, `git clone --quiet "$1" "$2/clone"; cd "$2/clone"; git tag "v$3"
		GOBIN=$2 CGO_ENABLED=0 go install -trimpath -buildvcs=true ./cmd/kubectl-jobcache; "$2/kubectl-jobcache" --version`,
		sandbox.RepositoryPath("."), t.TempDir(), version))
}

// install installs the release's chart, and checks that it runs the version and passes the live check.
func install(t *testing.T, c *sandbox.Cluster, flags ...string) {
	shell(t, `helm upgrade --install jobcache "jobcache-$1.tgz" --namespace jobcache --create-namespace --reset-values "${@:2}"`,
		append([]string{version}, flags...)...)
	c.WaitReady(t)
	const series = `jobcache_build_info{version="` + version + `"}`
	assert.Contains(t, c.Metrics(t, c.Agent(t, "n1")), series)
	assert.Contains(t, c.Metrics(t, &c.Controllers(t)[0]), series)
	assert.Contains(t, shell(t, `"$1" doctor --live -n "$2"`, installPlugin(t), c.Namespace(t)), "n1: it took a file from n2")
}

func load(t *testing.T, archive string) {
	shell(t, `"$1" load "$2"`, sandbox.RepositoryPath("hack/sandbox"), archive)
}

func TestTheChartRunsItsOwnImage(t *testing.T) {
	c, archive := sandbox.Connect(t), filepath.Join(t.TempDir(), "image.tar")
	shell(t, `skopeo --insecure-policy copy --quiet "$1" "docker-archive:$2:jobcache:$3"`, index, archive, version)
	load(t, archive)
	install(t, c)
	assert.Contains(t, c.Helm(t, "list", "--namespace", sandbox.Release, "-o", "json"),
		fmt.Sprintf(`"chart":"jobcache-%s","app_version":"%[1]s"`, version))
}

func TestTheDockerfilesImageRuns(t *testing.T) {
	c := sandbox.Connect(t)
	load(t, sandbox.RepositoryPath("dist/dockerfile.tar"))
	install(t, c, "--set", "image.tag=dockerfile")
}

// The agent cannot run like this, because QEMU's user mode lacks mount_setattr. hack/test-arm64 tests its packages.
func TestTheArm64ControllerAndKeeperRunUnderEmulation(t *testing.T) {
	c, root, archive := sandbox.Connect(t), unpack(t, "arm64"), filepath.Join(t.TempDir(), "image.tar")
	emulator, err := os.ReadFile(need.Program(t, "qemu-aarch64-static"))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(root+"/qemu", emulator, 0o755))
	shell(t, `"$1" "$2" jobcache:arm64 "$3" '{"Entrypoint":["/qemu","-cpu","neoverse-n1","/usr/bin/jobcache"]}'`,
		sandbox.RepositoryPath("hack/pack-image"), root, archive)
	load(t, archive)
	c.Install(t, nil)
	c.Kubectl(t, "set", "image", "--namespace", sandbox.Release, "deployment/jobcache-controller", "daemonset/jobcache-keeper", "*=jobcache:arm64")
	t.Cleanup(func() { c.Helm(t, "uninstall", sandbox.Release, "--namespace", sandbox.Release, "--no-hooks") })
	c.WaitReady(t)
	// Its pods have the controller's image, so they are emulated too.
	assert.Contains(t, shell(t, `"$1" doctor --live -n "$2"`, installPlugin(t), c.Namespace(t)), "n1: it took a file from n2")
}
