use std::process::ExitCode;

fn main() -> ExitCode {
    // Booting remounts the root and rewrites the network, which must never happen to a host.
    if !rustix::process::getpid().is_init() && !forkyard_agent::is_under_init() {
        eprintln!("forkyard-agent: this is a guest's init, and runs only as process 1");
        return ExitCode::FAILURE;
    }
    let Err(failure) = forkyard_agent::run();
    eprintln!("forkyard-agent: {failure:#}");
    let _ = rustix::termios::tcdrain(std::io::stderr());
    // If init exited, the kernel's panic would push that line out of what the host keeps.
    let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    ExitCode::FAILURE
}
