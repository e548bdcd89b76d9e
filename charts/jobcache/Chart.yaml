apiVersion: v2
name: jobcache
description: A node-local cache of files and archives for Kubernetes pods
type: application
version: 0.1.0
appVersion: dev
kubeVersion: ">=1.31.0-0"
