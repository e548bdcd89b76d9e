package pathfilter

import (
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/test/need"
)

func TestPatternsChooseAsGitignoreDoes(t *testing.T) {
	all := []string{".hidden", "a.json", "b c.txt", "docs/a.json", "docs/deep/docs/x.md", "lib/docs", "lib/lib/x/y.so"}
	for name, c := range map[string]struct{ include, exclude, want []string }{
		"no pattern":               {want: all},
		"a name, at any depth":     {include: []string{"*.json"}, want: []string{"a.json", "docs/a.json"}},
		"a leading slash":          {include: []string{"/*.json"}, want: []string{"a.json"}},
		"a leading dot and slash":  {include: []string{"./a.json"}, want: []string{"a.json"}},
		"a directory, not a file":  {include: []string{"docs/"}, want: []string{"docs/a.json", "docs/deep/docs/x.md"}},
		"a directory or a file":    {include: []string{"docs"}, want: []string{"docs/a.json", "docs/deep/docs/x.md", "lib/docs"}},
		"a star stops at a slash":  {include: []string{"docs/*.*"}, want: []string{"docs/a.json"}},
		"all below":                {include: []string{"lib/**"}, want: []string{"lib/docs", "lib/lib/x/y.so"}},
		"a file has nothing below": {include: []string{"lib/docs/**"}},
		"any directories between":  {include: []string{"docs/**/*.json", "docs/**/x.md"}, want: []string{"docs/a.json", "docs/deep/docs/x.md"}},
		"a false start":            {include: []string{"**/lib/x/*.so", "**/docs/x.md"}, want: []string{"docs/deep/docs/x.md", "lib/lib/x/y.so"}},
		"everything":               {include: []string{"**"}, want: all},
		"a negated class":          {include: []string{"/[!a.]*.*"}, want: []string{"b c.txt"}},
		"stray white space":        {include: []string{" b c.txt\r\n"}, want: []string{"b c.txt"}},
		"letter case counts":       {include: []string{"*.JSON"}},
		"only some, git's way":     {exclude: []string{"*", "!*/", "!*.md"}, want: []string{"docs/deep/docs/x.md"}},
		"part of a directory":      {include: []string{"/docs/", "!deep/"}, want: []string{"docs/a.json"}},
		"exclude wins":             {include: []string{"*.json"}, exclude: []string{"docs/"}, want: []string{"a.json"}},
		"a later line takes back":  {exclude: []string{"*", "!*.md"}, want: []string{"docs/deep/docs/x.md"}},
	} {
		filter, err := New(c.include, c.exclude)
		require.NoError(t, err, name)
		assert.ElementsMatch(t, c.want, slices.DeleteFunc(slices.Clone(all), func(path string) bool { return !filter.Keeps(path) }), name)
	}
}

func TestADirectoryIsSkippedOnlyIfNothingInItCanBeKept(t *testing.T) {
	filter, err := New(nil, []string{"_temporary/", ".hive-staging*", "/top/", "*.crc"})
	require.NoError(t, err)
	for dir, want := range map[string]bool{"_temporary": true, "a/_temporary": true, "a/.hive-staging_1": true, "top": true, "a/top": false, "a": false} {
		assert.Equal(t, want, filter.Excludes(dir), dir)
	}
	filter, err = New(nil, []string{"_temporary/", "!*.md"})
	require.NoError(t, err)
	assert.False(t, filter.Excludes("_temporary"))
}

func TestBelowAgreesWithKeeps(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pick := func(elements ...string) string { return elements[random.IntN(len(elements))] }
	lines := func() (chosen []string) {
		for range random.IntN(3) {
			chosen = append(chosen, pick("", "", "!")+pick("", "/", "/a/", "*/", "**/")+pick("a", "b", "*", "a/**")+pick("", "/"))
		}
		return chosen
	}
	var sawAll, sawNone int
	for range 3000 {
		filter, err := New(lines(), lines())
		require.NoError(t, err)
		dir := pick(".", "a", "b", "a/b", "b/a")
		all, none := filter.Below(dir)
		for _, name := range []string{"a", "b", "c", "a/a", "a/c", "b/a/b", "c/b"} {
			kept := filter.Keeps(filepath.Join(dir, name))
			require.False(t, all && !kept || none && kept, "%q and %q, on %s in %s", filter.Include, filter.Exclude, name, dir)
		}
		if all && !filter.Empty() {
			sawAll++
		} else if none {
			sawNone++
		}
	}
	assert.Greater(t, min(sawAll, sawNone), 100)
}

func TestRandomPatternsAgreeWithGit(t *testing.T) {
	git, dir, random := need.Program(t, "git"), t.TempDir(), rand.New(rand.NewPCG(1, 2))
	join := func(most int, elements ...string) string {
		chosen := make([]string, 1+random.IntN(most))
		for i := range chosen {
			chosen[i] = elements[random.IntN(len(elements))]
		}
		return strings.Join(chosen, "/")
	}
	var files []string
	for range 200 {
		files = append(files, join(5, "a", "b", "ab", "aab", "{a,b}"))
	}
	require.NoError(t, exec.Command(git, "init", "--quiet", dir).Run())
	for range 150 {
		line := join(1, "", "", "/") + join(4, "a", "b", "*", "**", "**", "a*", "*b", "?", "[!a]", "{a,b}") + join(1, "", "", "/")
		require.NoError(t, os.WriteFile(filepath.Join(dir, ".gitignore"), []byte(line), 0o600))
		command := exec.Command(git, append([]string{"-C", dir, "-c", "core.excludesFile=", "check-ignore", "--"}, files...)...)
		ignored, err := command.Output()
		require.Contains(t, []int{0, 1}, command.ProcessState.ExitCode(), err) // 1 is for none

		filter, err := New([]string{line}, nil)
		require.NoError(t, err, line)
		for _, file := range files {
			require.Equal(t, strings.Contains("\n"+string(ignored), "\n"+file+"\n"), filter.Keeps(file), "%s against %s", line, file)
		}
	}
}

func TestAMalformedPatternIsRefused(t *testing.T) {
	for _, pattern := range []string{"", " ", "[a", `a\`} {
		_, err := New(nil, []string{"fine", pattern})
		assert.Equal(t, fault.InvalidSpec, fault.ReasonOf(err), pattern)
		assert.ErrorContains(t, err, "exclude[1]", pattern)
	}
}
