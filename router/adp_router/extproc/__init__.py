"""The endpoint picker: Envoy's ext_proc protocol over the phases of a request. It needs the extra `extproc`."""
