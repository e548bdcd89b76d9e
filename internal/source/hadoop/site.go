package hadoop

import (
	"encoding/xml"
	"io"
	"maps"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/source"
)

const (
	// maxSubstitutions is Hadoop's own limit, which ends a cycle.
	maxSubstitutions = 20
	maxValueBytes    = 64 << 10
)

// Site is the properties of the Secret's core-site.xml and hdfs-site.xml.
type Site map[string]string

type siteFile struct {
	XMLName    xml.Name `xml:"configuration"`
	Properties []struct {
		Name  string `xml:"name"`
		Value string `xml:"value"`
		Final string `xml:"final"`
		// The short form is <property name="..." value="..."/>.
		ShortName  string `xml:"name,attr"`
		ShortValue string `xml:"value,attr"`
	} `xml:"property"`
}

func parseSite(secret source.Secret) (Site, error) {
	site, final := Site{}, map[string]bool{}
	for _, key := range []string{"core-site.xml", "hdfs-site.xml"} {
		if err := site.Read(secret.Bytes(key), final); err != nil {
			return nil, fault.New(fault.InvalidSpec, "the Secret's %s is not a Hadoop configuration (%w): "+
				"store the whole file, with kubectl create secret generic --from-file", key, err)
		}
	}
	return site, nil
}

// WithProperties returns a copy of a Secret in which the properties of its core-site.xml are keys too, for the sources
// that Hadoop has a connector for. A key that the Secret has itself wins.
func WithProperties(secret source.Secret) (source.Secret, error) {
	site, err := parseSite(secret)
	all := source.Secret{}
	for name := range site {
		all[name] = []byte(site.Get(name))
	}
	maps.Copy(all, secret)
	return all, err
}

// Read adds the properties of an XML file, which may be empty. final holds the names that no later file may set.
func (s Site) Read(data []byte, final map[string]bool) error {
	text := strings.TrimSpace(decodeText(data))
	if text == "" {
		return nil
	}
	decoder := xml.NewDecoder(strings.NewReader(text))
	decoder.CharsetReader = func(_ string, decoded io.Reader) (io.Reader, error) { return decoded, nil }
	var file siteFile
	if err := decoder.Decode(&file); err != nil {
		return err
	}
	for _, property := range file.Properties {
		if name := strings.TrimSpace(property.Name + property.ShortName); !final[name] {
			s[name] = strings.TrimSpace(property.Value + property.ShortValue)
			final[name] = strings.TrimSpace(property.Final) == "true"
		}
	}
	return nil
}

// decodeText reads UTF-8, or what a byte order mark announces.
func decodeText(data []byte) string {
	// Bad bytes are replaced, because the XML decoder would refuse them even in a comment.
	text, _, _ := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	return string(text)
}

var (
	reference = regexp.MustCompile(`\$\{([^${}\s]+)\}`)
	// environmentDefault matches env.NAME:-default and env.NAME-default.
	environmentDefault = regexp.MustCompile(`^env\.\w+:?-(.*)$`)
)

// Get returns a property with each ${other.property} expanded. A reference that is not defined
// stays as it is written, and the environment counts as empty.
func (s Site) Get(name string) string {
	value := s[name]
	for range maxSubstitutions {
		at := reference.FindStringSubmatchIndex(value)
		if at == nil || len(value) > maxValueBytes {
			break
		}
		other := value[at[2]:at[3]]
		replacement, defined := s[other]
		if fallback := environmentDefault.FindStringSubmatch(other); fallback != nil {
			replacement = fallback[1]
		} else if !defined {
			break
		}
		value = value[:at[0]] + replacement + value[at[1]:]
	}
	return value
}

// List returns the elements of a comma-separated property.
func (s Site) List(name string) []string {
	return strings.Fields(strings.ReplaceAll(s.Get(name), ",", " "))
}

// Is reports whether a property has this value, in any letter case.
func (s Site) Is(name, value string) bool {
	return strings.EqualFold(s.Get(name), value)
}
