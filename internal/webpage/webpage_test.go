package webpage

import (
	"cmp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestUnwanted(t *testing.T) {
	const page = "<!DOCTYPE html><title>Sign in</title>"
	for title, c := range map[string]struct {
		name, asked, reached, head string
		labelled, unwanted         bool
	}{
		"a page":                       {head: page, labelled: true, unwanted: true},
		"a page with no label":         {head: page, unwanted: true},
		"a name with no extension":     {name: "weights", head: page, labelled: true, unwanted: true},
		"after a mark and comments":    {head: "\ufeff\r\n<!--" + strings.Repeat("x", 2000) + "-->\n<HTML lang=en>", unwanted: true},
		"XHTML":                        {head: `<?xml version="1.0"?><!DOCTYPE html PUBLIC "-//W3C">`, unwanted: true},
		"UTF-16":                       {head: "\xff\xfe<\x00h\x00t\x00m\x00l\x00>\x00", unwanted: true},
		"only a script":                {head: "<script>location='/login'</script>", labelled: true, unwanted: true},
		"words at a sign-in address":   {reached: "/users/sign_in", head: "Please sign in", labelled: true, unwanted: true},
		"a page for a text file":       {name: "labels.txt", head: page, labelled: true, unwanted: true},
		"a form for a text file":       {name: "labels.txt", reached: "/gate", head: "<form>", labelled: true, unwanted: true},
		"a page's URI that redirects":  {asked: "/get.html", reached: "/gate", head: page, labelled: true, unwanted: true},
		"a script's URI":               {asked: "/get.php", head: page, labelled: true, unwanted: true},
		"a page's name":                {name: "Report.HTML", reached: "/sign_in", head: page, labelled: true},
		"a template's name":            {name: "mail.html.j2", head: page, labelled: true},
		"a page's URI":                 {name: "report", asked: "/report.html", head: page, labelled: true},
		"a template served as text":    {name: "base.jinja", head: page},
		"binary data labelled as HTML": {reached: "/login", head: "<html>\x00\x01", labelled: true},
		"CSV labelled as HTML":         {reached: "/get.php", head: "id,body\n1,<html></html>\n", labelled: true},
		"XML labelled as HTML":         {head: `<?xml version="1.0"?><configuration>`, labelled: true},
		"SVG labelled as HTML":         {head: `<!DOCTYPE svg PUBLIC "-//W3C"><svg>`, labelled: true},
		"tokens labelled as HTML":      {head: "<s>\n</s>\n<unk>\n", labelled: true},
		"Markdown labelled as HTML":    {name: "README.md", head: `<div align="center">`, labelled: true},
		"an empty file":                {reached: "/login", labelled: true},
	} {
		name := cmp.Or(c.name, "weights.bin")
		asked := cmp.Or(c.asked, "/"+name)
		sample := Sample{Head: []byte(c.head), Labelled: c.labelled, Asked: asked, Reached: cmp.Or(c.reached, asked)}
		assert.Equal(t, c.unwanted, sample.Unwanted(name), title)
	}
}
