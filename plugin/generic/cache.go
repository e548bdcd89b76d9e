package generic

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/hadoop"
)

// The names of Hadoop's properties. Each has its current name first, and then its deprecated one.
var (
	filesProperty             = []string{"mapreduce.job.cache.files", "mapred.cache.files"}
	archivesProperty          = []string{"mapreduce.job.cache.archives", "mapred.cache.archives"}
	classpathFilesProperty    = []string{"mapreduce.job.classpath.files", "mapred.job.classpath.files"}
	classpathArchivesProperty = []string{"mapreduce.job.classpath.archives", "mapred.job.classpath.archives"}
	symlinkProperty           = []string{"mapreduce.job.cache.symlink.create", "mapred.create.symlink"}
	fsProperty                = []string{"fs.defaultFS", "fs.default.name"}

	properties = [][]string{
		filesProperty, archivesProperty, classpathFilesProperty, classpathArchivesProperty, symlinkProperty, fsProperty,
		{"tmpfiles"}, {"tmparchives"}, {"tmpjars"},
	}
)

// maxListed limits the length of a list, to bound the work. It is well above the number of items that a JobCache takes.
const maxListed = 1024

// Item is a file, a folder or an archive to cache.
type Item struct {
	// Location is a URI, a path on the default file system or, if Local, a path on this machine.
	Location string
	Local    bool
	// Name is from the #fragment. Digests is the rest of that, such as "#sha256=HEX".
	Name, Digests      string
	Archive, Classpath bool
}

// Cache is what a command line asks of the cache.
type Cache struct {
	Items []Item
	// FS is the default file system, if one was named.
	FS string
	// Links is whether the items should appear in the working directory. As in Hadoop, they do unless a property says
	// no. It is nil if the command line had no Hadoop option or property.
	Links *bool
	// Ignored are the options and properties that were typed, and do not concern the cache.
	Ignored []string
}

// Cache interprets the options. readFile reads a -conf file.
func (o *Options) Cache(readFile func(string) ([]byte, error)) (Cache, error) {
	var c Cache
	for _, option := range o.spelled {
		if _, ignored := others[option]; ignored && !slices.Contains(c.Ignored, option) {
			c.Ignored = append(c.Ignored, option)
		}
	}
	site, err := o.site(readFile, &c)
	if err != nil {
		return Cache{}, err
	}
	if c.FS, err = fileSystem(cmp.Or(o.fs, site.Get(fsProperty[0]))); err != nil {
		return Cache{}, err
	}
	switch symlink := strings.ToLower(site.Get(symlinkProperty[0])); {
	case symlink == "no" || symlink == "false":
		c.Links = new(false)
	case symlink != "" && symlink != "yes" && symlink != "true":
		return Cache{}, fmt.Errorf("the property %s is %q; set it to yes or no", symlinkProperty[1], symlink)
	case len(o.spelled)+len(o.defines)+len(o.confs) > 0:
		c.Links = new(true)
	}
	return c, c.addLists(o, site)
}

// site returns the properties, each also under its current name. -D overrides -conf, and a later value an earlier one.
func (o *Options) site(readFile func(string) ([]byte, error), c *Cache) (hadoop.Site, error) {
	site := hadoop.Site{}
	set := func(name, value string) (known bool) {
		if i := slices.IndexFunc(properties, func(names []string) bool { return slices.Contains(names, name) }); i >= 0 {
			site[properties[i][0]] = value
			known = true
		}
		site[name] = value
		return known
	}
	for _, name := range o.confs {
		data, err := readFile(name)
		if err != nil {
			return nil, fmt.Errorf("-conf: %w", err)
		}
		file := hadoop.Site{}
		if err := file.Read(data, map[string]bool{}); err != nil {
			return nil, fmt.Errorf("-conf %s is not a Hadoop configuration (%w); "+
				"give an XML file with a <configuration> element", name, err)
		}
		for _, name := range slices.Sorted(maps.Keys(file)) {
			set(name, file[name])
		}
	}
	for _, define := range o.defines {
		name, value, ok := strings.Cut(define, "=")
		name = strings.TrimSpace(name)
		if !ok || name == "" {
			return nil, fmt.Errorf("-D %.80s: write a property as name=value", name)
		}
		if !set(name, strings.TrimSpace(value)) {
			c.Ignored = append(c.Ignored, "-D "+name) // Leave out the value, which may be a password.
		}
	}
	return site, nil
}

func fileSystem(text string) (string, error) {
	text = strings.TrimSpace(text)
	switch {
	case text == "" || text == "local" || isFileURI(text):
		return "", nil
	case !hasScheme(text):
		text = "hdfs://" + text // Hadoop's oldest form is host:port
	}
	if _, _, err := source.ParseURI("x", text); err != nil {
		return "", fmt.Errorf("-fs: %w", err)
	}
	return text, nil
}

func (c *Cache) addLists(o *Options, site hadoop.Site) error {
	flagOr := func(values []string, property string) string {
		return cmp.Or(strings.Join(values, ","), site.Get(property))
	}
	for _, list := range []struct {
		text     string
		defaults Item
	}{
		{site.Get(filesProperty[0]), Item{}},
		{strings.Join(o.cacheFiles, ","), Item{}},
		{flagOr(o.files, "tmpfiles"), Item{Local: true}},
		{flagOr(o.libjars, "tmpjars"), Item{Local: true, Classpath: true}},
		{withCommas(site.Get(classpathFilesProperty[0])), Item{Classpath: true}},
		{site.Get(archivesProperty[0]), Item{Archive: true}},
		{strings.Join(o.cacheArchives, ","), Item{Archive: true}},
		{flagOr(o.archives, "tmparchives"), Item{Local: true, Archive: true}},
		{withCommas(site.Get(classpathArchivesProperty[0])), Item{Archive: true, Classpath: true}},
	} {
		if strings.Count(list.text, ",") >= maxListed {
			return fmt.Errorf("a list has more than %d items; name their folder, or pack them in an archive", maxListed)
		}
		for _, text := range splitList(list.text) {
			text = strings.TrimSpace(text)
			if text == "" {
				continue
			}
			item, err := c.parse(text, list.defaults)
			if err != nil {
				return err
			}
			c.add(item)
		}
	}
	return nil
}

// withCommas converts a class path property to a comma-separated list. Hadoop 1 separated its paths with colons.
func withCommas(text string) string {
	if strings.Contains(text, "://") || strings.HasPrefix(text, "file:/") || strings.HasPrefix(text, "hdfs:/") {
		return text
	}
	return strings.ReplaceAll(text, ":", ",")
}

var (
	scheme   = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9+.-]*:/`)
	hostless = regexp.MustCompile(scheme.String() + `(//|[^/])`)
)

func hasScheme(text string) bool { return scheme.MatchString(text) }

func isFileURI(text string) bool { return strings.HasPrefix(strings.ToLower(text), "file:/") }

// parse parses one element of a list. defaults has the list's settings: a path without a scheme is local if defaults
// is.
func (c *Cache) parse(text string, defaults Item) (Item, error) {
	item := defaults
	location, fragment, _ := strings.Cut(text, "#")
	item.Location = location
	if item.Location == "" {
		return Item{}, fmt.Errorf("%.80q has nothing before its #; write it as path#name", text)
	}
	item.Local = defaults.Local && !hasScheme(text)
	if item.Local {
		return item.withFragment(fragment)
	}
	uri, fragment, err := source.ParseURI(text, cmp.Or(c.FS, "hdfs:///"))
	if err != nil {
		return Item{}, fmt.Errorf("the item %q: %w", hidePassword(item.Location), err)
	}
	switch {
	case uri.Scheme == "file" && (uri.Host != "" && uri.Host != "localhost" || uri.Path == ""):
		return Item{}, fmt.Errorf("%s names a host; write a local file as file:///path", source.Redact(uri))
	case uri.Scheme == "file":
		item.Location, item.Local = uri.Path, true
	case hostless.MatchString(text):
		item.Location = c.Complete(item.Location)
	}
	return item.withFragment(fragment)
}

func (i Item) withFragment(text string) (Item, error) {
	fragment, err := source.ParseFragment(text)
	if err != nil {
		return Item{}, fmt.Errorf("the item %q: %w", hidePassword(i.Location), err)
	}
	i.Name, i.Digests = fragment.Name, fragment.Digests()
	return i, nil
}

// hidePassword returns only the last path element of a location, which may be a URI with a credential.
func hidePassword(location string) string {
	location, _, _ = strings.Cut(location[strings.LastIndex(location, "@")+1:], "?")
	return location[strings.LastIndex(location, "/")+1:]
}

// Complete puts the default file system before a bare path, and its host into hdfs:///path.
func (c *Cache) Complete(location string) string {
	uri, _, err := source.ParseURI(location, c.FS)
	if err != nil {
		return location
	}
	return uri.String()
}

// add adds an item unless it is already there. A class path property adds no second item for a path that another list
// names: it marks that item as on the class path.
func (c *Cache) add(item Item) {
	for i, other := range c.Items {
		if other.Archive != item.Archive || other.Local != item.Local {
			continue
		}
		marks := item.Classpath && item.Name == "" && !item.Local && c.samePlace(item.Location, other.Location)
		if marks || other.Location == item.Location && other.Name == item.Name && other.Digests == item.Digests {
			c.Items[i].Classpath = other.Classpath || item.Classpath
			return
		}
	}
	c.Items = append(c.Items, item)
}

func (c *Cache) samePlace(marked, listed string) bool {
	marked, listed = c.Complete(marked), c.Complete(listed)
	uri, err := url.Parse(listed)
	return marked == listed || err == nil && marked == uri.Path
}
