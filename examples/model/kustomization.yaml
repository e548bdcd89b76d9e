resources: [embed.yaml]
configMapGenerator:
  - name: embed
    files: [serve.py]
