apiVersion: 1
providers:
  - { name: Lendstream, type: file, options: { path: /dashboards } }
