apiVersion: v2
name: gpupool
description: GPU memory pooled and shared between the pods of a node
type: application
version: 0.2.0
appVersion: "0.2.0"
