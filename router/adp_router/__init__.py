"""adp-router. Only `adp_router.embed` is for other programs to import; every other module is private."""
