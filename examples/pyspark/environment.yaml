channels: [conda-forge]
dependencies:
  - python=3.12
  - pandas=2
  - pyarrow-core
