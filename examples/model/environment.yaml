channels: [conda-forge]
dependencies:
  - python=3.12
  - sentence-transformers=5
  - pytorch=*=cpu_generic*
