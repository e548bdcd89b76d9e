// Package generic parses those of Hadoop's generic options, and of Hadoop Streaming's, that concern the cache.
package generic

import (
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// spelledFlag is a hidden flag by which Normalize tells Options which of Hadoop's option names were used.
const spelledFlag = "hadoop-spelling"

// cacheOptions maps each Hadoop option that concerns the cache to our flag. Each takes a value.
var cacheOptions = map[string]string{
	"-files": "files", "-archives": "archives", "-libjars": "libjars", "-fs": "fs", "-conf": "conf",
	"-file": "files", "-cacheFile": "cache-file", "-cacheArchive": "cache-archive", "-jobconf": "define",
}

// others has Hadoop Streaming's remaining options, and whether each takes a value. They must be removed, or pflag would
// read -output as -o utput.
var others = map[string]bool{
	"-input": true, "-output": true, "-mapper": true, "-reducer": true, "-combiner": true, "-partitioner": true,
	"-inputformat": true, "-outputformat": true, "-inputreader": true, "-numReduceTasks": true, "-cmdenv": true,
	"-mapdebug": true, "-reducedebug": true, "-io": true, "-jt": true, "-tokenCacheFile": true,
	"-verbose": false, "-lazyOutput": false, "-background": false,
}

// Options are the flags as they were typed.
type Options struct {
	files, archives, libjars  []string
	cacheFiles, cacheArchives []string
	confs, defines            []string
	fs                        string
	spelled                   []string
}

// AddFlags declares the flags that Normalize writes.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringArrayVar(&o.files, "files", nil,
		"files and folders, local or URIs, with commas between; #name renames one (also -files)")
	flags.StringArrayVar(&o.archives, "archives", nil, "archives to unpack, in the same form (also -archives)")
	flags.StringArrayVar(&o.libjars, "libjars", nil,
		"jars for the class path, in the same form; dir/* is all of a folder's (also -libjars)")
	flags.StringArrayVar(&o.cacheFiles, "cache-file", nil,
		"a file that needs no upload; a bare path is on --fs (also -cacheFile)")
	flags.StringArrayVar(&o.cacheArchives, "cache-archive", nil, "an archive that needs no upload (also -cacheArchive)")
	flags.StringArrayVar(&o.confs, "conf", nil, "a Hadoop XML file to read properties from (also -conf)")
	flags.StringArrayVarP(&o.defines, "define", "D", nil, "a Hadoop property, as name=value")
	flags.StringVar(&o.fs, "fs", "", "the default file system, such as hdfs://namenode:8020 (also -fs)")
	flags.StringArrayVar(&o.spelled, spelledFlag, nil, "")
	flags.Lookup(spelledFlag).Hidden = true
}

// Normalize rewrites Hadoop's options as flags that pflag can parse. It leaves everything after -- unchanged.
func Normalize(args []string) (flags []string) {
	for len(args) > 0 && args[0] != "--" {
		arg := args[0]
		args = args[1:]
		option, value, joined := strings.Cut(arg, "=")
		flag, isCacheOption := cacheOptions[option]
		takesValue, isOther := others[option]
		if !isCacheOption && !isOther {
			flags = append(flags, arg)
			continue
		}
		flags = append(flags, "--"+spelledFlag+"="+option)
		var values []string
		if joined {
			values = []string{value}
		} else if (isCacheOption || takesValue) && len(args) > 0 && args[0] != "--" {
			values, args = []string{args[0]}, args[1:]
		}
		// These two take every word up to the next option, so that shell wildcards work.
		for (option == "-file" || option == "-input") && len(args) > 0 && !strings.HasPrefix(args[0], "-") {
			values, args = append(values, args[0]), args[1:]
		}
		if !isCacheOption {
			continue
		}
		if len(values) == 0 {
			return append(flags, "--"+flag) // pflag will report the missing value.
		}
		for _, value := range values {
			flags = append(flags, "--"+flag+"="+value)
		}
	}
	return slices.Concat(flags, args)
}
