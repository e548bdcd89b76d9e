package objects

import (
	"context"
	"strings"

	"github.com/jobcache/jobcache/internal/content"
	"github.com/jobcache/jobcache/internal/fault"
	"github.com/jobcache/jobcache/internal/listing"
	"github.com/jobcache/jobcache/internal/source"
)

// maxPages ends a listing of which include and exclude keep next to nothing.
const maxPages = 10_000

func (s *objectSource) list(ctx context.Context, keep func(string) bool) (*listing.Listing, error) {
	blobs := listing.NewSorter(s.spill)
	defer blobs.Close()
	found, anyEmpty := false, false
	err := s.walk(ctx, func(blob content.Blob, unreadable error) error {
		found = true
		switch {
		case !keep(blob.Path):
			return nil
		case unreadable != nil:
			return unreadable
		case blobs.Len() == content.MaxFiles:
			return fault.New(fault.TooLarge, "the directory has more than %d files, which is the limit: "+
				"name a longer prefix, or narrow it with include or exclude", content.MaxFiles)
		}
		anyEmpty = anyEmpty || blob.Size == 0
		return blobs.Add(blob)
	})
	switch {
	case err != nil:
		return nil, err
	case !found:
		return nil, fault.New(fault.NotFound, "there is no object under %.300q: "+
			"check the URI, letter case included, and leave the last / off a single object", s.key)
	}
	sorted := blobs.Sorted(ctx)
	if anyEmpty {
		sorted = source.WithoutFolderMarkers(sorted)
	}
	files, err := listing.Write(s.spill, source.CheckListing(sorted))
	if err != nil || files.Files == 0 {
		return files, err
	}
	// Credentials that may list the objects may still be unable to read them.
	if err := s.CheckRead(ctx, files.First); err != nil {
		files.Close()
		return nil, err
	}
	return files, nil
}

// walk visits every object under the prefix, except those that only mark a folder.
func (s *objectSource) walk(ctx context.Context, visit func(blob content.Blob, unreadable error) error) error {
	token := ""
	for range maxPages {
		page, next, err := s.listPage(ctx, token)
		if err != nil {
			return err
		}
		for _, object := range page {
			listedAs, below := strings.CutPrefix(object.Key, s.key)
			if !below || object.Folder || source.IsFolderKey(object.Key, object.Size) {
				continue
			}
			if err := visit(blobOf(listedAs, object), object.Unreadable); err != nil {
				return err
			}
		}
		// A page may be short or even empty, and still not be the last.
		switch next {
		case "":
			return nil
		case token:
			return fault.New(fault.SourceUnavailable, "the server sends the same page of the listing again: check the server")
		}
		token = next
	}
	return fault.New(fault.TooLarge, "the listing has more than %d pages, which is the limit: name a longer prefix", maxPages)
}

func (s *objectSource) listPage(ctx context.Context, token string) (page []Object, next string, err error) {
	err = source.GetPage(ctx, token == "", func() (err error) {
		ctx, cancel := context.WithTimeout(ctx, 4*requestTimeout) // Azure allows itself 30 s for a page.
		defer cancel()
		page, next, err = s.List(ctx, s.key, token, 0)
		return err
	})
	return page, next, err
}
