"""Builds templates as users do, and keeps their logs."""

from e2b import Sandbox, Template

from sandboxes import LIFETIME_SECONDS, PATIENCE_SECONDS

BUILD_SECONDS = 3600


def build(template, name, **options):
    """Builds a template through the SDK, and returns the lines of its log."""
    lines = []
    try:
        Template.build(template, name, on_build_logs=lambda it: lines.append(it.message), **options)
    finally:
        print(*lines, sep="\n")
    return lines


def build_by_cli(cli, *arguments, **options):
    done = cli.attempt("template", "build", *arguments, timeout=BUILD_SECONDS, **options)
    print(done.stderr)
    assert done.returncode == 0
    return done.stderr.splitlines()


def start(name, kind=Sandbox, **options):
    return kind.create(name, timeout=LIFETIME_SECONDS, request_timeout=PATIENCE_SECONDS, **options)
