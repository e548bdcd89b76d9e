# `make image` runs the same two scripts, and needs no Docker engine.
FROM golang:1.26-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends libisal-dev ca-certificates
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION
RUN hack/build bin/jobcache && hack/rootfs bin/jobcache /rootfs

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/jobcache"]
