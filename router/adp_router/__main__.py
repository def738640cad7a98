from adp_router.cli.main import app

app(prog_name="adp-router")
