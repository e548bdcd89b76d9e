package store

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
)

func TestANewVersionKeepsNoLinkToADamagedCopy(t *testing.T) {
	for name, condemn := range map[string]func(*node, Files){
		"withheld":    func(n *node, files Files) { n.Withhold(files, errRot) },
		"quarantined": func(n *node, files Files) { n.Quarantine(files, errRot) },
	} {
		t.Run(name, func(t *testing.T) {
			n, g := newNode(t, mib), newGate()
			n.cache(version("v1", kib))
			h := holdOf("h", version("v2", kib))
			n.begin(h, g.after(func(ctx context.Context, e content.Entry, staging *Staging) error {
				data, _, _ := staging.Predecessor()
				return errors.Join(n.write(ctx, e, staging), os.Link(data+"/a", staging.DataPath()+"/linked"))
			}))
			<-g.arrived
			condemn(n, n.files(version("v1", kib)))
			assert.NoFileExists(t, n.get(h).Entries[0].Path+"/linked")
			n.requireAccounted()
		})
	}
}

func TestADamagedCopyDoesNotReturnWithItsDisk(t *testing.T) {
	for name, condemn := range map[string]func(*node, Files){
		"withheld":    func(n *node, files Files) { n.Withhold(files, errRot)() },
		"quarantined": func(n *node, files Files) { n.Quarantine(files, errRot) },
	} {
		t.Run(name, func(t *testing.T) {
			dir, item, sound := tmpfs(t, "size=4m"), file("a", kib), file("sound", kib)
			n := openNode(t, Config{Disks: ampleDisks(dir)})
			n.cache(item)
			n.cache(sound)
			n.settle()
			require.NoError(t, unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
			condemn(n, n.files(item))
			n.sweep()
			require.NoError(t, unix.Mount("", dir, "", unix.MS_REMOUNT, ""))
			n.settle()
			n.sweep()
			lease := n.get(holdOf("h", item, sound))
			assert.False(t, lease.Entries[0].Hit)
			assert.True(t, lease.Entries[1].Hit)
		})
	}
}

func TestThePagesOfAQuarantinedCopyGiveWay(t *testing.T) {
	n := newNode(t, pageRoom(3))
	key := n.paged()
	n.put(key, 1, 2, 3)
	files, _ := n.Files(key)
	n.Quarantine(files, errRot)
	n.get(holdOf("eager", file("eager", 2*mib)))
}

func TestAddManifestLeavesADownloadItsRoom(t *testing.T) {
	n, dir := smallNode(t)
	item, g := file("a", kib), newGate()
	n.get(holdOf("h", item))
	leaveFree(t, dir, 25)
	n.begin(holdOf("running", file("running", mib)), g.after(failWith(nil)))
	<-g.arrived
	err := n.AddManifest(n.files(item), func(path string) (string, error) {
		return "large", os.WriteFile(path, make([]byte, mib), 0o600)
	})
	assert.Equal(t, fault.NoSpace, fault.ReasonOf(err))
}
