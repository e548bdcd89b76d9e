package azure

import (
	"cmp"
	"context"
	"encoding/xml"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/jobcache/jobcache/internal/source"
	"github.com/jobcache/jobcache/internal/source/objects"
)

const (
	maxResults = 5000
	// maxPageBytes allows each blob its 8 KiB of metadata.
	maxPageBytes = 64 << 20
)

type listedBlob struct {
	Name struct {
		Text string `xml:",chardata"`
		// Encoded is set if the name has a character that XML cannot hold.
		Encoded bool `xml:",attr"`
	}
	VersionID  string `xml:"VersionId"`
	Properties properties
	Metadata   struct {
		Entries []struct {
			XMLName xml.Name
			Value   string `xml:",chardata"`
		} `xml:",any"`
	}
}

func (b listedBlob) object() (_ objects.Object, err error) {
	key, folder := b.Name.Text, false
	if b.Name.Encoded {
		if key, err = url.PathUnescape(key); err != nil {
			return objects.Object{}, errNotAzure
		}
	}
	for _, entry := range b.Metadata.Entries {
		folder = folder || slices.Contains(folderMarks, strings.ToLower(entry.XMLName.Local)) && strings.EqualFold(entry.Value, "true")
	}
	return b.Properties.object(key, b.VersionID, folder)
}

func (c *container) List(ctx context.Context, prefix, token string, limit int) (page []objects.Object, next string, err error) {
	resp, err := c.send(ctx, http.MethodGet, "", url.Values{
		"restype": {"container"}, "comp": {"list"}, "include": {"metadata"},
		"prefix": {prefix}, "marker": {token}, "maxresults": {strconv.Itoa(cmp.Or(limit, maxResults))},
	}, http.Header{})
	if err != nil {
		return nil, "", err
	}
	defer resp.Body.Close()
	var listed struct {
		XMLName    xml.Name     `xml:"EnumerationResults"`
		Blobs      []listedBlob `xml:"Blobs>Blob"`
		NextMarker string
	}
	err = source.DecodeResponse(ctx, resp.Body, maxPageBytes, func(body []byte) error {
		if xml.Unmarshal(body, &listed) != nil {
			return errNotAzure
		}
		return nil
	})
	page = make([]objects.Object, len(listed.Blobs))
	for i := 0; err == nil && i < len(page); i++ {
		page[i], err = listed.Blobs[i].object()
	}
	return page, listed.NextMarker, err
}
