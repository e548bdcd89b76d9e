package submit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/jobcache/jobcache/api/v1alpha1"
	"github.com/jobcache/jobcache/internal/itemspec"
	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/plugin/generic"
	"github.com/jobcache/jobcache/plugin/staging"
)

// anyBaseURI is a placeholder for the chart's sources.baseURI, which the plugin does not know.
const anyBaseURI = "hdfs:///"

// maxItems is the most that the API takes in a JobCache.
const maxItems = 128

// plan is a JobCache's spec, and the uploads that it needs.
type plan struct {
	spec    v1alpha1.JobCacheSpec
	secrets secrets
	area    *staging.Area
	uploads []*staging.Local
}

func makePlan(ctx context.Context, o Options, cache generic.Cache) (*plan, error) {
	if len(cache.Items) == 0 {
		return nil, errors.New("nothing to cache; give --files, --archives or --libjars")
	}
	p := &plan{spec: v1alpha1.JobCacheSpec{BaseURI: cache.FS}}
	var err error
	if p.secrets, err = parseSecrets(o.Secrets); err != nil {
		return nil, err
	}
	if o.Staging != "" {
		if p.area, err = staging.NewArea(cache.Complete(o.Staging)); err != nil {
			return nil, err
		}
	}
	items, err := expand(cache.Items)
	if err != nil {
		return nil, err
	}
	for _, item := range items {
		if err := p.add(ctx, item); err != nil {
			return nil, err
		}
	}
	_, err = itemspec.Parse(&p.spec, anyBaseURI)
	return p, err
}

// plannedItem is an item to add to the spec. For a local folder that replaces dir/*, jars lists the files to upload.
type plannedItem struct {
	generic.Item
	jars []string
}

// expand turns each local dir/* on the class path into one item for each jar, so that only changed jars are uploaded
// next time. If that gives too many items, it turns each dir/* into one folder instead.
func expand(listed []generic.Item) ([]plannedItem, error) {
	var perJar, perFolder []plannedItem
	for _, item := range listed {
		dir, last := filepath.Split(item.Location)
		if !item.Local || !item.Classpath || last != "*" {
			perJar = append(perJar, plannedItem{Item: item})
			perFolder = append(perFolder, plannedItem{Item: item})
			continue
		}
		folder := plannedItem{Item: item}
		folder.Location = cmp.Or(dir, ".")
		children, err := os.ReadDir(folder.Location)
		if err != nil {
			return nil, err
		}
		for _, child := range children {
			if strings.EqualFold(filepath.Ext(child.Name()), ".jar") {
				item.Location = filepath.Join(dir, child.Name())
				perJar = append(perJar, plannedItem{Item: item})
				folder.jars = append(folder.jars, child.Name())
			}
		}
		if len(folder.jars) == 0 {
			return nil, fmt.Errorf("%s* matches no jar; correct it, or leave it out", dir)
		}
		perFolder = append(perFolder, folder)
	}
	if len(perJar) > maxItems {
		return perFolder, nil
	}
	return perJar, nil
}

func (p *plan) add(ctx context.Context, listed plannedItem) error {
	file := v1alpha1.File{Item: v1alpha1.Item{URI: listed.Location, Name: listed.Name, Classpath: listed.Classpath}}
	if listed.Local {
		local, err := p.stage(ctx, listed)
		if err != nil {
			return err
		}
		file.URI = p.area.Locate(local)
		if !local.Folder {
			file.SHA256 = local.Hash
		}
	} else if dir, wild := strings.CutSuffix(file.URI, "/*"); wild && listed.Classpath && !listed.Archive {
		file.URI, file.Include = dir+"/", []string{"/*.jar", "/*.JAR"}
	}
	file.URI += listed.Digests
	uri, _, err := source.ParseURI(file.URI, cmp.Or(p.spec.BaseURI, anyBaseURI))
	if err != nil {
		return err
	}
	if name := p.secrets.of(uri.Scheme); name != "" {
		file.SecretRef = &v1alpha1.SecretReference{Name: name}
	}
	if listed.Archive {
		p.spec.Archives = append(p.spec.Archives, v1alpha1.Archive{Item: file.Item})
	} else {
		p.spec.Files = append(p.spec.Files, file)
	}
	return nil
}

func (p *plan) stage(ctx context.Context, listed plannedItem) (*staging.Local, error) {
	info, err := os.Stat(listed.Location)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%s does not exist on this machine; "+
			"as in Hadoop a path with no scheme is local, so write a remote one like hdfs:///path", listed.Location)
	case err != nil:
		return nil, err
	case info.IsDir() && listed.Archive:
		return nil, fmt.Errorf("%s is a folder, not an archive; list it under --files", listed.Location)
	case p.area == nil:
		return nil, fmt.Errorf("%s is on this machine, where no node can read it; "+
			"add --staging with a directory in HDFS or S3 to upload it to", listed.Location)
	case p.area.URI.Scheme != "hdfs" && p.secrets.of(p.area.URI.Scheme) == "":
		return nil, errors.New("staging in S3 takes --secret: " +
			"the Secret with which this command uploads, and the nodes download")
	}
	local, err := staging.Read(ctx, listed.Location, listed.jars...)
	p.uploads = append(p.uploads, local)
	return local, err
}
