# Sourced by the scripts beside it, after they have set `root` to the checkout.

fail() {
    echo "$*" >&2
    exit 1
}

find_python() {
    for candidate in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 python3.14 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
        [ -z "${PYTHON:-}" ] || break
    done
    fail "adp-router needs Python 3.11 or later, and found: $("${PYTHON:-python3}" --version 2>&1 || true)
Install a newer one, or name it: PYTHON=/path/to/python3.11 $0"
}

# use_environment [EXTRA]: install the checkout into .venv unless it is there already, and put .venv on the PATH.
use_environment() {
    venv=$root/.venv
    # A virtual environment cannot be moved, nor outlive its interpreter.
    if [ "$(cat "$venv/.checkout" 2>/dev/null)" != "$root" ] || ! "$venv/bin/python" -c '' 2>/dev/null; then
        python=$(find_python) || exit 1
        "$python" -m venv --clear "$venv" ||
            fail "Cannot create $venv. On Debian and Ubuntu, install the package python3-venv."
        printf '%s\n' "$root" >"$venv/.checkout"
    fi
    stamp=$venv/.installed${1:+-$1}
    wanted=$(cat "$root/pyproject.toml" "$root/scripts/constraints.txt" | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing into $venv. This takes a minute or two, once." >&2
        rm -f "$venv"/.installed*
        (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
            --constraint scripts/constraints.txt --editable ".${1:+[$1]}" >&2) ||
            fail "The installation failed; pip's reason is above."
        if "$venv/bin/python" -c 'import envoy, opentelemetry.sdk' 2>/dev/null; then # see docs/guides/monitor.md
            "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --force-reinstall --no-deps \
                --constraint "$root/scripts/constraints.txt" opentelemetry-proto >&2 ||
                fail "The installation failed; pip's reason is above."
        fi
        echo "$wanted" | tee "$venv/.installed" >"$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}
