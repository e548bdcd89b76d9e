//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/jobcache/jobcache/plugin/doctor"
	"github.com/jobcache/jobcache/plugin/top"
	"github.com/jobcache/jobcache/test/need"
	"github.com/jobcache/jobcache/test/s3server"
	"github.com/jobcache/jobcache/test/sandbox"
)

func TestPlugin(t *testing.T) {
	t.Parallel()
	w, dir := newWorld(t), t.TempDir()
	server := s3server.Start(t, s3server.Options{Host: sandbox.Address})
	server.MakeBucket(t, "team")
	w.secret("s3", server.Secret())
	w.Kubectl(t, "create", "rolebinding", "editor", "--namespace", w.ns, "--clusterrole", "edit", "--user", "editor")
	// try runs a line as typed in dir, where kubectl finds the plugin that `make plugin` has built.
	try := func(line string) (string, error) {
		command := exec.CommandContext(t.Context(), need.Program(t, "sh"), "-c", `kubectl jobcache --namespace "$NS" `+line)
		command.Dir = dir
		command.Env = append(os.Environ(), "NS="+w.ns, "DICTIONARY="+w.origin.URL("dictionary"), "PATH="+sandbox.RepositoryPath("bin")+":"+os.Getenv("PATH"))
		var stderr strings.Builder
		command.Stderr = &stderr
		out, err := command.Output()
		t.Logf("kubectl jobcache %s\n%s%s", line, &stderr, out)
		return string(out), err
	}
	run := func(line string) string {
		out, err := try(line)
		require.NoError(t, err)
		return out
	}

	var node string
	step(t, "a Streaming command line's options give a pod that runs ./mapper.py", func() {
		archive, _ := packedTree(t, 3)
		const mapper = "#!/bin/sh -e\ntest -n \"$(ls env)\"\necho \"$1\" | cat - words conf/stop >out\ncat out\necho $CLASSPATH\n"
		require.NoError(t, os.Mkdir(filepath.Join(dir, "conf"), 0o755))
		for name, data := range map[string]string{"mapper.py": mapper, "conf/stop": "the\n", "env.tgz": string(archive), "udf.jar": w.ns} {
			require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(data), 0o644))
		}
		w.origin.Put("dictionary", []byte("cat\n"))
		run(`submit wc --as editor --staging s3://team/staging --secret s3=s3 \
			-D mapred.reduce.tasks=0 -Dmapred.create.symlink=yes -files "mapper.py,conf,$DICTIONARY#words" -archives env.tgz#env -libjars udf.jar \
			--image ` + sandbox.Image + ` -- ./mapper.py '$(JOBCACHE_DIR)'`)
		pod := &w.WaitComplete(t, &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Namespace: w.ns, Name: "wc"}})[0]
		assert.Equal(t, "$(JOBCACHE_DIR)\ncat\nthe\n.:/jobcache/udf.jar\n", w.Logs(t, pod))
		node = pod.Spec.NodeName
	})

	step(t, "an editor prefetches it, and sees less of its status", func() {
		assert.Contains(t, run("prefetch wc --as editor --wait --timeout 3m -l kubernetes.io/hostname="+node), "Prefetch: Cached")
		assert.Regexp(t, `(?s)Job/wc .*`+node+` +Ready +\[#+\] 100%`, run("status wc"))
		assert.Regexp(t, `(?s)is ready.*Nodes: 1 ready.*mapper.py .*those who may list CacheEntries`, run("status wc --as editor"))
	})

	step(t, "top and doctor read the agents", func() {
		var usage top.Report
		require.NoError(t, json.Unmarshal([]byte(run("top -o json --node "+node)), &usage))
		assert.GreaterOrEqual(t, usage.Total.Entries, 5)
		assert.Positive(t, usage.Total.UsedBytes)
		assert.Positive(t, usage.Total.MissedBytes)
		assert.Positive(t, usage.Total.OriginBytes)

		out, _ := try("doctor -o json")
		var report doctor.Report
		require.NoError(t, json.Unmarshal([]byte(out), &report))
		require.NotEmpty(t, report.Findings)
		for _, finding := range report.Findings {
			// Other tests are breaking nodes of their own meanwhile.
			if finding.Check == "Agents" || finding.Check == "Keepers" || finding.Check == "Disks" {
				assert.NotRegexp(t, `\b`+node+`\b`, finding.Detail)
				assert.NotEqual(t, doctor.Skipped, finding.Verdict, finding)
			} else {
				assert.Equal(t, doctor.OK, finding.Verdict, finding)
			}
		}
	})

	step(t, "purge spares what is in use, and then empties the node of it", func() {
		assert.Contains(t, run("purge wc"), "Spared 5 entries")
		run("prefetch wc --stop")
		entry := w.waitRefs(node, w.origin.URL("dictionary"), 0)
		sandbox.Eventually(t, "all to be unused", func(context.Context) error {
			if out := run("purge wc --dry-run"); !strings.Contains(out, "Would purge 5 entries") {
				return errors.New(out)
			}
			return nil
		})
		assert.Contains(t, run("purge wc --timeout 3m"), "Purged 5 entries")
		w.waitEvicted(entry)
	})
}
