// Package webpage tells a web page, such as a sign-in form, from the file that was asked for.
package webpage

import (
	"bytes"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/html"

	"github.com/jobcache/jobcache/internal/text"
)

// HeadSize is how many of a file's first bytes are looked at.
const HeadSize = 4096

// Remedy is the advice that ends every error about an unwanted page.
const Remedy = "check the URI and the item's credentials, as a sign-in may be needed; " +
	"if you want the page, give the item a name that ends in .html, or a sha256"

var (
	staticPage  = []string{"html", "htm", "xhtml", "xht", "shtml", "mhtml"}
	dynamicPage = []string{"php", "asp", "aspx", "jsp", "cfm"}
	// mayHoldHTML has the extensions of text files that can begin with HTML.
	mayHoldHTML = []string{
		"txt", "md", "markdown", "mdx", "xml", "xsl", "xslt", "vue", "svelte", "tmpl",
		"tpl", "template", "gohtml", "j2", "jinja", "jinja2", "hbs", "mustache", "erb", "ejs", "ftl", "twig", "liquid",
	}

	documentTags = []string{"html", "head", "body"}
	// fragmentTags can begin a page that leaves out its outer tags, but they can also begin an XML or Markdown file.
	fragmentTags = []string{
		"meta", "title", "link", "script", "noscript", "style", "iframe", "frameset", "form", "div", "main",
		"section", "header", "nav", "center", "table", "h1", "h2", "h3", "p", "pre", "span", "a", "b", "br", "img",
	}

	signInName = regexp.MustCompile(
		`(?i)^(sign[-_]?(in|on)|log[-_]?(in|on)|sso|auth|authorize)(\.(html?|php|aspx?|jsp|action|do))?$`)
)

// Sample is the start of what a server sent.
type Sample struct {
	// Head is up to HeadSize bytes.
	Head []byte
	// Labelled is true if the Content-Type said HTML. That alone proves nothing, because some servers send that type
	// with every file.
	Labelled bool
	// Asked is the path of the item's URI, and Reached the path where redirects ended.
	Asked, Reached string
}

// Unwanted reports whether the sample is a web page, although the item's name says that it should not be one.
func (s Sample) Unwanted(name string) bool {
	sameFile := path.Base(s.Asked) == path.Base(s.Reached)
	if Named(name) || sameFile && hasExtension(s.Asked, staticPage) {
		return false
	}
	head := text.Decode(s.Head)
	if head == "" || strings.ContainsRune(head, 0) { // Binary data is not a page.
		return false
	}
	tag := firstTag(head)
	switch {
	case slices.Contains(documentTags, tag):
		return s.Labelled || !hasExtension(name, mayHoldHTML)
	case !s.Labelled:
		return false
	case !sameFile && signInName.MatchString(path.Base(s.Reached)):
		return true
	}
	textFile := sameFile && hasExtension(name, mayHoldHTML)
	return slices.Contains(fragmentTags, tag) && !textFile
}

// Named reports whether a file name is that of a web page, such as index.html or index.html.gz.
func Named(name string) bool {
	return hasExtension(name, staticPage) || hasExtension(name, dynamicPage) ||
		hasExtension(strings.TrimSuffix(name, path.Ext(name)), staticPage)
}

// MayBeginWith reports whether a page can begin with that byte, which must start a tag, white space or a byte order
// mark.
func MayBeginWith(first byte) bool { return strings.IndexByte("< \t\r\n\xef\xfe\xff", first) >= 0 }

func hasExtension(name string, among []string) bool {
	return slices.Contains(among, strings.ToLower(strings.TrimPrefix(path.Ext(name), ".")))
}

// firstTag returns the tag with which head begins, after any comments, or "". HTML's doctype counts as the tag html.
func firstTag(head string) string {
	tokens := html.NewTokenizer(strings.NewReader(head))
	for {
		switch tokens.Next() {
		case html.CommentToken: // An XML declaration is one too.
		case html.TextToken:
			if len(bytes.TrimSpace(tokens.Text())) > 0 {
				return ""
			}
		case html.DoctypeToken:
			root, _, _ := strings.Cut(strings.Join(strings.Fields(string(tokens.Text())), " "), " ")
			return strings.ToLower(root)
		case html.StartTagToken, html.SelfClosingTagToken:
			name, _ := tokens.TagName()
			return string(name)
		default:
			return ""
		}
	}
}
