package hub

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Model is a small public repository on the real Hub.
const Model = "sentence-transformers/all-MiniLM-L6-v2"

// DownloadModel returns a directory with Model's configuration and tokenizer, less than 1 MB, as the Hub's own
// client gives them. It needs that client and huggingface.co only until the user's cache directory has them.
func DownloadModel() (dir string, err error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir = filepath.Join(cache, "jobcache", filepath.Base(Model))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	staging, err := os.MkdirTemp(filepath.Dir(dir), "staging-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(staging)
	if err := Download(staging, nil, Model,
		"--include", "*config.json", "--include", "tokenizer.json", "--include", "vocab.txt"); err != nil {
		return "", err
	}
	if err := os.Rename(staging, dir); err != nil && !errors.Is(err, os.ErrExist) { // Another process may have been first.
		return "", err
	}
	return dir, nil
}

// Download runs `hf download` into dir, with a Secret's keys in its environment, and removes the client's own records.
func Download(dir string, secret map[string][]byte, args ...string) error {
	records := filepath.Join(dir, ".cache")
	cmd := exec.Command("hf", append([]string{"download", "--local-dir", dir}, args...)...)
	cmd.Env = append(os.Environ(), "HF_HOME="+records, "HF_HUB_DISABLE_TELEMETRY=1", "HF_HUB_DISABLE_UPDATE_CHECK=1")
	for key, value := range secret {
		cmd.Env = append(cmd.Env, key+"="+string(value))
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("hf download: %w\n%s", err, output)
	}
	return os.RemoveAll(records)
}
