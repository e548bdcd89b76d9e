# With no tag, `make dist` uses VERSION.
IMAGE ?= jobcache$(if $(filter dist,$(MAKECMDGOALS)),,:dev)
# Each costs `make dist` a compile of every dependency.
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
# Where the krew manifest of `make dist` says that the plugin's archives are.
DOWNLOAD_URL ?= https://example.org/jobcache
# The image's tags. Tools and tests that use them too share its compiled packages.
export TAGS := isal,netgo,osusergo
# The image of the pods that `make test-cluster` runs.
BUSYBOX ?= busybox:stable
export RUN KEEP RELEASED VERSION

# $(call with,GROUPS) COMMAND runs a command with those groups of programs, installing any that are missing.
with = PATH=$$(hack/tools $(1)) &&

.PHONY: help build image plugin dist generate check-generated lint test test-unit test-e2e test-vm test-cluster test-dist test-examples soak fuzz demo down bench bench-listings bench-scale

help: ## List the targets.
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' Makefile

build: ## Build bin/jobcache.
	$(call with,build) hack/build bin/jobcache

image: build ## Write dist/image.tar, tagged IMAGE, with no Docker engine.
	hack/image bin/jobcache '$(IMAGE)' dist/image.tar

plugin: ## Build bin/kubectl-jobcache.
	go build -tags $(TAGS) -buildvcs=false -ldflags '-s -w -X github.com/jobcache/jobcache/internal/version.stamped=$(VERSION)' -o bin/kubectl-jobcache ./cmd/kubectl-jobcache

dist: ## Write a release to dist/release. Give VERSION=1.2.3, and IMAGE and DOWNLOAD_URL for where it will be published.
	$(call with,build dist) VERSION='$(or $(VERSION),0.0.0-dev)' hack/dist '$(IMAGE)' '$(DOWNLOAD_URL)' $(PLATFORMS)

generate: ## Regenerate the deep-copy code, CRDs and RBAC, the chart's copies, docs/reference.md and docs/performance.svg.
	GOFLAGS="$$GOFLAGS -tags=$(TAGS)" hack/generate

check-generated: ## Fail if `make generate` changes anything.
	hack/check-unchanged $(MAKE) generate

lint: ## Check the Go code, go.mod, the scripts and the chart.
	$(call with,build lint) hack/lint

test: ## Run the unit, envtest and e2e tests. Without root, run what it can.
	hack/test e2e unit

test-unit: ## Run the unit and envtest tests. RUN=PATTERN selects tests.
	hack/test unit

test-e2e: ## Run the upgrade test, the e2e tests and one round of the soak in the sandbox, as root. RUN=PATTERN selects tests; KEEP=1 leaves it up.
	hack/test e2e

test-vm: plugin ## Run the e2e tests that touch the node in a virtual machine, as root. RUN and KEEP work as for test-e2e.
	hack/test-vm

test-cluster: plugin ## Run the e2e tests that break nothing on your own cluster. Give CLUSTER=KUBECONFIG-FILE and ADDRESS=IP.
	hack/test-cluster '$(CLUSTER)' '$(ADDRESS)' '$(BUSYBOX)'

test-dist: ## Make a release and use each part of it, build the Dockerfile, and run the arm64 image under emulation, as root.
	$(MAKE) dist VERSION=1.2.3-test IMAGE=jobcache
	$(call with,dist-test) VERSION=1.2.3-test hack/build-dockerfile jobcache:dockerfile dist/dockerfile.tar
	$(call with,sources dist dist-test) hack/with-sandbox hack/test-in-sandbox dist -timeout 60m
	$(call with,dist dist-test) hack/test-arm64

test-examples: ## Run the examples, and Prometheus, in the sandbox, as root. RUN and KEEP work as for test-e2e.
	$(call with,sources archives examples) go run -tags $(TAGS) ./test/prepare && data=$$(hack/example-data) && \
	  EXAMPLE_DATA=$$data hack/with-sandbox hack/test-in-sandbox examples -timeout 30m

soak: ## Run jobs under faults in the sandbox, as root, for SOAK_TIME (20m) from SOAK_SEED (1).
	$(call with,sources) go run -tags $(TAGS) ./test/prepare && hack/with-sandbox hack/test-in-sandbox soak -timeout 0

fuzz: ## Run each fuzzer for FUZZ_TIME (1m). RUN=PATTERN selects fuzzers.
	$(call with,build archives) hack/fuzz

demo: ## Show jobcache at work in the sandbox, as root, and leave it up.
	$(MAKE) image IMAGE=jobcache:dev
	$(call with,demo) hack/demo

down: ## Take the sandbox down.
	hack/sandbox down

bench: ## Run the benchmarks in the sandbox, as root. RUN and KEEP work as for test-e2e.
	$(call with,sources archives bench) go run -tags $(TAGS) ./test/prepare && data=$$(hack/bench-data) && \
	  BENCH_DATA=$$data hack/with-sandbox hack/test-in-sandbox bench -bench "$${RUN:-.}" -benchtime 1x -timeout 2h
	go test -tags $(TAGS) -vet=off -run '^$$' -bench "$${RUN:-.}" ./agent/store
	$(call with,cluster) go test -tags $(TAGS),bench -vet=off -run '^$$' -bench "$${RUN:-.}" -benchtime 1x -timeout 1h ./test/swarm ./internal/pipeline

bench-listings: ## Measure memory with twenty directories of a million files, in the sandbox, as root.
	RUN='^$$' BENCH_LISTINGS=1 hack/with-sandbox hack/test-in-sandbox bench -bench Listings -benchtime 1x -timeout 2h

bench-scale: ## Measure placement at 100 and 1,000 simulated nodes. SCALE_NODES=200 is quicker.
	$(call with,build cluster) go test -vet=off -tags $(TAGS),bench -run '^$$' -bench Scale -benchtime 1x -timeout 2h ./test/scale
