//go:build soak

package soak

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	agentstore "github.com/jobcache/jobcache/agent/store"
	"github.com/jobcache/jobcache/test/sandbox"
)

const (
	scrubInterval = 2 * time.Second
	// findWithin is how long an agent may run with a damaged copy in service. A check rests for most of its time.
	findWithin = 2 * time.Minute
	// reportWithin is how long the report of a dropped page may take. It comes when all pages have been checked.
	reportWithin = 30 * time.Second
	// marker is what the damage writes.
	marker = "DAMAGED!"
)

// damageKind is one kind of file in a store.
type damageKind struct {
	name string
	// footprint is a pattern that the entry's footprint matches, and files is where the files are, with KEY for its key.
	footprint, files string
	// podsRead is whether pods read such a file. If they do not, its damage excuses nothing.
	podsRead bool
}

const pageDamage = "page"

var damageKinds = []damageKind{
	{"file", `"kind":"File"`, "entries/KEY*/data", true},
	{"directory member", `"kind":"Directory"`, "entries/KEY*/data/", true},
	{"unpacked member", `"kind":"Archive"`, "entries/KEY*/data/", true},
	{"packed copy", `.`, "packed/KEY*/", false},
	{pageDamage, `.`, "entries/KEY*/pages/", true},
	{"manifest", `.`, "entries/KEY*/meta/manifest.jsonl", false},
}

// agentScript sets $agent to the agent's process and $found to its count of damaged entries. It fails if none runs.
const agentScript = `agent=$(pgrep --oldest --full '^/usr/bin/jobcache agent')
found=$(nsenter --net --target "$agent" curl -fsS --noproxy '*' --max-time 5 http://127.0.0.1:8080/metrics |
	awk '$1 == "jobcache_damaged_entries_total" { print $2 }')
[ "$found" ]
`

// damageScript overwrites some bytes of a file of a kind, and keeps its time, as a failing disk would.
// It takes only entries that pods hold, since others seldom stay until their next check.
const damageScript = `cd "$1"; kind=$2 pattern=$3 choice=$4 marker=$5
files=($(for entry in $(grep -il "$kind" entries/*/footprint.json | cut -d / -f 2); do
	grep -qs "$entry" holds/*.json || continue
	[[ $pattern != */data* || ! -d entries/$entry/pages ]] || continue # That data is a listing.
	find ${pattern/KEY/${entry%-*}} -type f -size +${#marker}c || true
done | sort))
file=${files[choice % ${#files[@]}]}
` + agentScript + `
read -r inode size modified < <(stat -c '%i %s %y' "$file")
offset=$((choice % (size - ${#marker})))
printf %s "$marker" | dd of="$file" bs=${#marker} seek=$offset oflag=seek_bytes conv=notrunc,nocreat status=none
touch -c -d "$modified" "$file" || true
echo "$file $inode $offset $agent $found"`

// lookScript prints the agent's figures; then each directory that has the damaged bytes in service, with a hard link
// if it is a newer version; and then the hold records.
const lookScript = `cd "$1"; inode=$2 offset=$3 marker=$4
for file in $(find entries packed staging -inum "$inode" 2>/dev/null); do
	dir=$(cut -d / -f 1,2 <<<"$file")
	[[ $dir != entries/* || -e $dir/footprint.json ]] || continue
	! cmp -s -n ${#marker} -i "$offset:0" "$file" <(printf %s "$marker") || dirs+=" $dir"
done
[ -d holds ]
figures=$(set +e; bash -ec "$5"'echo $agent $found' 2>/dev/null; true)
echo "${figures:-0 0}$dirs"
cat holds/*.json 2>/dev/null || true`

// damage is some overwritten bytes on one node.
type damage struct {
	damageKind
	node, file, inode, offset string
	// agent and foundBefore are the agent's process and its count of damaged entries.
	agent, foundBefore string
	// entries has the names of the copies that have had the bytes.
	entries map[string]bool
	// served is how long a running agent has had them in service, and gone is how long since it has not.
	served, gone time.Duration
	lastLook     time.Time
}

// podItem is an item in one pod's volume.
type podItem struct{ namespace, pod, item string }

// damager damages the nodes' disks in the background, and follows each damage until it is found or evicted.
// A node has one at a time, so that its agent's count says which was found. It is safe for concurrent use.
type damager struct {
	*sandbox.Cluster
	t      *testing.T
	nodes  []string
	random *rand.Rand

	// working is held while a script runs, and guards open.
	working sync.Mutex
	open    map[string]*damage

	mu sync.Mutex
	// wanted has the kinds that wait for a node with such a file. One that is evicted before it is found is wanted again.
	wanted []damageKind
	// exposed has the pods that held a damaged copy before it was found.
	exposed       map[podItem]bool
	made, found   map[string]int
	longestServed time.Duration
	stopped       bool
}

func startDamager(t *testing.T, c *sandbox.Cluster, nodes []string, random *rand.Rand) *damager {
	d := &damager{
		Cluster: c, t: t, nodes: nodes, random: random,
		open: map[string]*damage{}, exposed: map[podItem]bool{}, made: map[string]int{}, found: map[string]int{},
	}
	var running sync.WaitGroup
	running.Go(func() {
		for ; t.Context().Err() == nil; time.Sleep(tick) {
			d.lookAtAll()
			d.damageIdleNodes()
		}
	})
	t.Cleanup(running.Wait)
	return d
}

// wantEachKind is the fault.
func (d *damager) wantEachKind() {
	for _, kind := range damageKinds {
		d.want(kind)
	}
}

func (d *damager) want(kind damageKind) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.stopped && !slices.Contains(d.wanted, kind) {
		d.wanted = append(d.wanted, kind)
	}
}

// damageIdleNodes tries the first wanted kind on each node that has no damage.
func (d *damager) damageIdleNodes() {
	d.working.Lock()
	defer d.working.Unlock()
	for _, i := range d.random.Perm(len(d.nodes)) {
		node := d.nodes[i]
		if d.open[node] != nil {
			continue
		}
		kind, ok := d.nextWanted()
		if !ok {
			return
		}
		printed, err := d.TryOnNode(node, damageScript, store, kind.footprint, kind.files, fmt.Sprint(d.random.Int32()), marker)
		if err != nil { // The node is down, or has no such file.
			d.want(kind)
			continue
		}
		f := strings.Fields(printed)
		d.t.Logf("%s damaged the %s on %s: %s", time.Now().Format(time.TimeOnly), kind.name, node, f[0])
		d.open[node] = &damage{
			damageKind: kind, node: node, file: f[0], inode: f[1], offset: f[2], agent: f[3], foundBefore: f[4],
			entries: map[string]bool{strings.Split(f[0], "/")[1]: true}, lastLook: time.Now(),
		}
		d.mu.Lock()
		d.made[kind.name]++
		d.mu.Unlock()
	}
}

func (d *damager) nextWanted() (kind damageKind, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if ok = len(d.wanted) > 0; ok {
		kind, d.wanted = d.wanted[0], d.wanted[1:]
	}
	return kind, ok
}

// lookAtAll returns how many damages are still open.
func (d *damager) lookAtAll() int {
	d.working.Lock()
	defer d.working.Unlock()
	for node, open := range d.open {
		if d.look(open) {
			delete(d.open, node)
		}
	}
	return len(d.open)
}

// look notes which pods hold the damaged copy, and reports whether the damage has ended.
func (d *damager) look(at *damage) (ended bool) {
	printed, err := d.TryOnNode(at.node, lookScript, store, at.inode, at.offset, marker, agentScript)
	elapsed := time.Since(at.lastLook)
	at.lastLook = time.Now()
	if err != nil { // The node is down.
		return false
	}
	first, records, _ := strings.Cut(printed, "\n")
	fields := strings.Fields(first)
	agent, count, dirs := fields[0], fields[1], fields[2:]
	inService := false
	for _, dir := range dirs {
		area, name, _ := strings.Cut(dir, "/")
		at.entries[name], inService = true, inService || area != "staging"
	}
	if agent != "0" && agent != at.agent {
		at.agent, at.foundBefore = agent, "0"
	}
	reported := agent != "0" && count != at.foundBefore

	holders := at.holders(records)
	d.mu.Lock()
	for _, holder := range holders {
		d.exposed[holder] = d.exposed[holder] || at.podsRead
	}
	d.longestServed = max(d.longestServed, at.served)
	d.mu.Unlock()

	switch {
	case inService && agent != "0":
		if at.served += elapsed; at.served > findWithin {
			d.t.Errorf("the damaged %s %s on %s is still in service after %s", at.name, at.file, at.node, at.served)
			return true
		}
		return false
	case inService:
		return false
	case reported:
		d.t.Logf("%s the %s on %s was found after %s", time.Now().Format(time.TimeOnly), at.name, at.node, at.served.Round(time.Second))
		d.mu.Lock()
		defer d.mu.Unlock()
		d.found[at.name]++
		return true
	case len(dirs) > 0 || at.name == pageDamage && len(holders) > 0:
		if at.gone += elapsed; at.gone < reportWithin {
			return false
		}
	}
	d.t.Logf("%s the %s on %s went with no report", time.Now().Format(time.TimeOnly), at.name, at.node)
	d.want(at.damageKind)
	return true
}

// holders returns the pods whose hold records give them a damaged copy.
func (at *damage) holders(records string) (holders []podItem) {
	for decoder := json.NewDecoder(strings.NewReader(records)); ; {
		var record struct {
			Hold    agentstore.Hold
			Entries []struct{ Name string }
		}
		if decoder.Decode(&record) != nil {
			return holders
		}
		for i, entry := range record.Entries {
			if claim := record.Hold.Claim; at.entries[entry.Name] {
				holders = append(holders, podItem{claim.Namespace, claim.Pod, record.Hold.Revision.Items[i].Name})
			}
		}
	}
}

// excuses reports whether a pod held a damaged copy of an item, on its own node, before that was found.
func (d *damager) excuses(read podItem) bool {
	d.lookAtAll() // The pod may have come since the last look.
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.exposed[read]
}

// neverFound returns the kinds of damage that no agent has reported yet.
func (d *damager) neverFound() (names []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, kind := range damageKinds {
		if d.found[kind.name] == 0 {
			names = append(names, kind.name)
		}
	}
	return names
}

// stop makes no more damage. What is open is still followed.
func (d *damager) stop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.wanted, d.stopped = nil, true
}

func (d *damager) requireAllEnded() {
	sandbox.Eventually(d.t, "each damage to be found or evicted", func(context.Context) error {
		if open := d.lookAtAll(); open > 0 {
			return fmt.Errorf("%d are not", open)
		}
		return nil
	})
	d.mu.Lock()
	d.t.Logf("damage made: %v; found: %v; in service for at most %s", d.made, d.found, d.longestServed.Round(time.Second))
	d.mu.Unlock()
	require.Empty(d.t, d.neverFound(), "kinds of damage that were never found")
}
