package generic_test

import (
	"io"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/jobcache/jobcache/plugin/generic"
)

const jobXML = "\ufeff<?xml version=\"1.0\"?>\r\n<configuration>\r\n" +
	"<property><name>app</name><value>/myapp</value></property>" +
	"<property><name>fs.default.name</name><value>hdfs://conf:8020</value></property>" +
	"<property><name>mapred.cache.files</name><value>${app}/a#x,\r\n ${app}/b</value></property>" +
	"</configuration>"

func parse(line, conf string) (generic.Cache, error) {
	var options generic.Options
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	options.AddFlags(flags)
	if err := flags.Parse(generic.Normalize(strings.Split(line, " "))); err != nil {
		return generic.Cache{}, err
	}
	return options.Cache(func(name string) ([]byte, error) {
		if name != "job.xml" {
			return nil, fs.ErrNotExist
		}
		return []byte(conf), nil
	})
}

type items = []generic.Item

var yes, no = new(true), new(false)

var lines = map[string]generic.Cache{
	"--files a,b#c --files=d": {Items: items{{Location: "a", Local: true}, {Location: "b", Name: "c", Local: true}, {Location: "d", Local: true}}},
	"-files m.py,hdfs://nn/d#x%20y -archives file:///e%20f.tgz#env -libjars l.jar,m.py": {Links: yes, Items: items{
		{Location: "m.py", Local: true, Classpath: true}, {Location: "hdfs://nn/d", Name: "x y"}, {Location: "l.jar", Local: true, Classpath: true},
		{Location: "/e f.tgz", Name: "env", Local: true, Archive: true},
	}},
	"-fs nn:9000 -files hdfs:///a": {FS: "hdfs://nn:9000", Links: yes, Items: items{{Location: "hdfs://nn:9000/a"}}},
	"--files https://h/a?spr=https,http&sig=s#x,b&c=d,https://h/e?f=1,2,3&sig=s,dt=1/g,https://h/i?sig=s&spr=https,http,http": {Items: items{
		{Location: "https://h/a?spr=https,http&sig=s", Name: "x"}, {Location: "b&c=d", Local: true}, {Location: "https://h/e?f=1,2,3&sig=s"},
		{Location: "dt=1/g", Local: true}, {Location: "https://h/i?sig=s&spr=https,http"}, {Location: "http", Local: true},
	}},
	"-Dmapred.cache.files=https://h/a?spr=https,http&sig=s,https://h/b?c&sig=t": {Links: yes, Items: items{
		{Location: "https://h/a?spr=https,http&sig=s"}, {Location: "https://h/b?c&sig=t"},
	}},
	"-fs local -files=a": {Links: yes, Items: items{{Location: "a", Local: true}}},
	"-Dmapred.cache.files=/old -D mapreduce.job.cache.files=/new#n -D mapred.create.symlink=NO": {Links: no, Items: items{{Location: "/new", Name: "n"}}},
	"-Dmapred.cache.files=hdfs://nn/a.jar#lib,/b -Dmapred.job.classpath.files=/a.jar:/c.jar": {Links: yes, Items: items{
		{Location: "hdfs://nn/a.jar", Name: "lib", Classpath: true}, {Location: "/b"}, {Location: "/c.jar", Classpath: true},
	}},
	"-fs hdfs://nn:1 -Dmapred.cache.archives=/a.zip -Dmapreduce.job.classpath.archives=hdfs://nn:1/a.zip,hdfs://other/a.zip": {FS: "hdfs://nn:1", Links: yes, Items: items{
		{Location: "/a.zip", Archive: true, Classpath: true}, {Location: "hdfs://other/a.zip", Archive: true, Classpath: true},
	}},
	"-Dtmpfiles=lost -files won -Dtmpjars=j": {Links: yes, Items: items{{Location: "won", Local: true}, {Location: "j", Local: true, Classpath: true}}},
	"-conf job.xml":                          {FS: "hdfs://conf:8020", Links: yes, Items: items{{Location: "/myapp/a", Name: "x"}, {Location: "/myapp/b"}}},
	"-Dmapreduce.job.cache.files=/d -conf job.xml -fs hdfs://flag": {FS: "hdfs://flag", Links: yes, Items: items{{Location: "/d"}}},
	"-D mapred.reduce.tasks=2 -input a b -output out -mapper m.py -verbose -file m.py r.py -cacheFile /c#d -cacheArchive /e -- -files x": {
		Links: yes, Ignored: []string{"-input", "-output", "-mapper", "-verbose", "-D mapred.reduce.tasks"},
		Items: items{{Location: "/c", Name: "d"}, {Location: "m.py", Local: true}, {Location: "r.py", Local: true}, {Location: "/e", Archive: true}},
	},
}

func TestCommandLines(t *testing.T) {
	for line, want := range lines {
		got, err := parse(line, jobXML)
		require.NoError(t, err, line)
		assert.Equal(t, want, got, line)
	}
}

var refusals = map[string]string{
	"-files":                        "flag needs an argument: --files",
	"-files -- command":             "flag needs an argument: --files",
	"-files #name":                  "nothing before its #",
	"-files file://dir/a":           "file:///path",
	"-files https://u:hunter2@h:x/": "malformed host or port",
	"-D name":                       "name=value",
	"-Dmapred.create.symlink=maybe": "yes or no",
	"-conf missing.xml":             "file does not exist",
	"-conf job.xml":                 "not a Hadoop configuration",
	"-fs hdfs://nn:port":            "-fs: ",
}

func TestRefusals(t *testing.T) {
	for line, want := range refusals {
		_, err := parse(line, "name=value")
		require.ErrorContains(t, err, want, line)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	_, err := parse("-files "+strings.Repeat("a,", 100_000), "")
	assert.ErrorContains(t, err, "more than 1024 items")
}

func FuzzCommandLine(f *testing.F) {
	for line := range lines {
		f.Add(line, jobXML)
	}
	for line := range refusals {
		f.Add(line, "<configuration><property name='tmpfiles' value='${tmpfiles}${tmpfiles}'/></configuration>")
	}
	f.Fuzz(func(t *testing.T, line, conf string) {
		args := strings.Split(line, " ")
		flags := generic.Normalize(args)
		require.Equal(t, flags, generic.Normalize(flags), "none of Hadoop's spellings is left")
		cache, err := parse(line, conf)
		if err != nil {
			return
		}
		if at := slices.Index(args, "--"); at >= 0 && slices.Contains(flags, "--") {
			require.Equal(t, args[at:], flags[len(flags)-len(args[at:]):], "the command is the user's text")
		}
		for i, item := range cache.Items {
			require.NotEmpty(t, item.Location)
			require.NotContains(t, cache.Items[:i], item)
		}
	})
}
