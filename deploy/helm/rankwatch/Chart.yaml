apiVersion: v2
name: rankwatch
description: A sidecar on each node that names the rank that broke a PyTorch training job
type: application
version: 0.4.0
appVersion: "0.4.0"
