{{/* As templates, so that `helm upgrade` upgrades them. Users' JobCaches outlive an uninstall; what jobcache writes does not. */}}
{{- $jobCaches := .Files.Get "generated/jobcache.dev_jobcaches.yaml" | fromYaml }}
{{- $_ := set $jobCaches.metadata.annotations "helm.sh/resource-policy" "keep" }}
{{ toYaml $jobCaches }}
{{ .Files.Get "generated/jobcache.dev_cacheentries.yaml" }}
{{ .Files.Get "generated/jobcache.dev_nodecaches.yaml" }}
{{ .Files.Get "generated/jobcache.dev_sharedjobcaches.yaml" }}
