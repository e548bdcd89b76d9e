version: "2"
run:
  build-tags: [isal, e2e, bench, examples, soak, upgrade]
linters:
  default: standard
  disable: [govet] # `make lint` runs go vet itself
  enable: [bodyclose, copyloopvar, depguard, errorlint, gocritic, misspell, nilerr, nolintlint, revive, unconvert, unparam, usestdlibvars]
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      rules:
        api:
          files: ["**/api/**"]
          deny:
            - {pkg: github.com/jobcache/jobcache, desc: the API types import nothing of ours}
        agent:
          files: ["**/agent/**"]
          deny:
            - {pkg: github.com/jobcache/jobcache/controllers, desc: the agent and the controller meet only in internal}
        controllers:
          files: ["**/controllers/**"]
          deny:
            - {pkg: github.com/jobcache/jobcache/agent, desc: the agent and the controller meet only in internal}
        plugin:
          files: ["**/plugin/**", "!$test"]
          deny:
            - {pkg: github.com/jobcache/jobcache/agent, desc: "the plugin builds without cgo, and for macOS"}
            - {pkg: github.com/jobcache/jobcache/agent/unpack, desc: "the plugin builds without cgo, and for macOS"}
        shared:
          files: ["**/plugin/**", "**/cmd/kubectl-jobcache/**", "**/internal/**"]
          deny:
            - {pkg: github.com/jobcache/jobcache/controllers, desc: what the plugin shares with the controller lives in internal}
        store:
          files: ["**/agent/store/**"]
          deny:
            - {pkg: k8s.io, desc: the store knows only disks}
            - {pkg: sigs.k8s.io, desc: the store knows only disks}
            - {pkg: net, desc: the store knows only disks}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
