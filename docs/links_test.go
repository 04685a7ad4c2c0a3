package docs

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

var (
	codeBlock   = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	codeSpan    = regexp.MustCompile("`[^`\n]*`")
	link        = regexp.MustCompile(`\]\(([^)\s]+)[^)]*\)`)
	heading     = regexp.MustCompile(`(?m)^#+ +(.*)$`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

func prose(root fs.FS, page string) (string, error) {
	text, err := fs.ReadFile(root, page)
	return codeBlock.ReplaceAllString(string(text), ""), err
}

// anchors names the headings as GitHub does.
func anchors(text string) (names []string) {
	seen := map[string]int{}
	for _, h := range heading.FindAllStringSubmatch(text, -1) {
		name := strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-")
		seen[name]++
		if seen[name] > 1 {
			name = fmt.Sprintf("%s-%d", name, seen[name]-1)
		}
		names = append(names, name)
	}
	return names
}

func leadsSomewhere(root fs.FS, page, target string) bool {
	file, anchor, _ := strings.Cut(target, "#")
	if file != "" {
		page = path.Join(path.Dir(page), file)
	}
	if anchor == "" || path.Ext(page) != ".md" {
		_, err := fs.Stat(root, page)
		return err == nil
	}
	text, err := prose(root, page)
	return err == nil && slices.Contains(anchors(text), anchor)
}

func brokenLinks(t *testing.T, root fs.FS) (broken []string) {
	err := fs.WalkDir(root, ".", func(page string, entry fs.DirEntry, err error) error {
		switch {
		case page == ".git" && entry.IsDir():
			return fs.SkipDir
		case err != nil || path.Ext(page) != ".md":
			return err
		}
		text, err := prose(root, page)
		for _, l := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(text, ""), -1) {
			if !strings.Contains(l[1], ":") && !leadsSomewhere(root, page, l[1]) {
				broken = append(broken, page+": "+l[1])
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return broken
}

func TestRelativeLinksLeadSomewhere(t *testing.T) {
	for _, l := range brokenLinks(t, os.DirFS("..")) {
		t.Errorf("%s leads nowhere", l)
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	const page = "# `A`, b\n# A b\n```\n# code\n[x](in-code)\n```\n`f[i](x)` [x](#a-b-1) [x](#code) [x](d) [x](gone)"
	got := brokenLinks(t, fstest.MapFS{
		"a.md":   {Data: []byte(page)},
		"d/b.md": {Data: []byte("[x](../a.md#a-b) [x](../a.md#c) [x](https://example.com/)")},
	})
	if want := []string{"a.md: #code", "a.md: gone", "d/b.md: ../a.md#c"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
