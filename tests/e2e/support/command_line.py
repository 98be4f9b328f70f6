"""Runs the `forkyard` binary as a user does: with pipes, or on a terminal."""

import json
import os
import pty
import select
import subprocess
import termios
from contextlib import ExitStack

from region import wait_for
from sandboxes import PATIENCE_SECONDS

FAILED = 125


class CommandLine(ExitStack):
    """Runs the binary. As a context, it ends the processes that it has left running."""

    def __init__(self, binary, folder):
        super().__init__()
        self.binary = binary
        self.folder = folder

    def attempt(self, *arguments, **options):
        options = {"cwd": self.folder, "input": "", "timeout": PATIENCE_SECONDS} | options
        return subprocess.run([self.binary, *arguments], capture_output=True, text=True, **options)

    def __call__(self, *arguments, **options):
        """The output of a verb that must succeed, and say nothing else."""
        done = self.attempt(*arguments, **options)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options))

    def sh(self, sandbox, script):
        return self("exec", sandbox, "bash", "-c", script)

    def refusal(self, *arguments, **options):
        done = self.attempt(*arguments, **options)
        assert done.returncode == FAILED, done
        return done.stderr

    def start(self, *arguments, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "text": True} | pipes | options
        process = self.enter_context(subprocess.Popen([self.binary, *arguments], **options))
        self.callback(process.kill)
        return process

    def on_terminal(self, *arguments):
        ours, theirs = pty.openpty()
        self.callback(os.close, ours)
        self.callback(os.close, theirs)
        termios.tcsetwinsize(theirs, (30, 100))
        settings = termios.tcgetattr(theirs)
        command = ["setsid", "--ctty", self.binary, *arguments]
        ends = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        process = subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **ends)
        self.enter_context(process)
        self.callback(process.kill)
        return Terminal(process, ours, settings)


class Terminal:
    def __init__(self, process, fd, settings):
        self.process = process
        self.fd = fd
        self.settings = settings
        self.unread = b""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        def shown():
            while select.select([self.fd], [], [], 0)[0]:
                self.unread += os.read(self.fd, 65536)
            return text.encode() in self.unread

        try:
            wait_for(repr(text), shown)
        except TimeoutError as error:
            error.add_note(f"the terminal shows {self.unread!r}")
            raise
        self.unread = self.unread.partition(text.encode())[2]

    def is_as_it_was(self):
        return termios.tcgetattr(self.fd) == self.settings

    def exit_code(self):
        code = self.process.wait(PATIENCE_SECONDS)
        assert self.is_as_it_was()
        return code
