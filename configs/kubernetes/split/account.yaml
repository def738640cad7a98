apiVersion: v1
kind: ServiceAccount
metadata:
  name: replica
automountServiceAccountToken: false
