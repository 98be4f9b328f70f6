//! Drives QEMU over QMP. Device state travels as a migration stream with the memory left out.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use forkyard_sys::IoContext;
use futures::{StreamExt, TryStreamExt};
use qapi::futures::{QapiService, QmpStreamTokio};
use qapi::qmp::{self, MigrationCapability, MigrationCapabilityStatus, MigrationStatus, RunState};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use crate::jail::open_to_all;
use crate::supervised::Halted;
use crate::{Error, MAX_STATE_BYTES, refused};

/// The socket to which QEMU saves its devices. It has this path both in the VMM's folder and in its
/// jail.
const OUTGOING: &str = "run/save.sock";

/// A QEMU that has been taken over could send a line with no end.
const MAX_LINE_BYTES: usize = 64 << 10;

const SHUT_DOWN: &str = "its guest shut down or reset";

type Commands = QapiService<QmpStreamTokio<OwnedWriteHalf>>;

pub struct Monitor {
    commands: Arc<Commands>,
    /// Set while a `stop` is under way, so that its STOP event causes no query that would delay a
    /// capture.
    is_stopping: Arc<AtomicBool>,
    /// The stream for a snapshot's devices, while QEMU waits for them.
    incoming: Option<UnixStream>,
    /// Whether each migration that has ended completed.
    migrations: mpsc::Receiver<bool>,
    dir: PathBuf,
}

impl Monitor {
    /// Returns once QEMU has built its machine. `halted` is set if the guest ever stops for good.
    pub async fn open(socket: UnixStream, dir: &Path, halted: Halted) -> Result<Self, Error> {
        let (read, write) = socket.into_split();
        let lines = FramedRead::new(read, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
        let lines = lines.map_ok(|line| Bytes::from(line + "\n")).map_err(std::io::Error::other);
        let greeted = QmpStreamTokio::open_split(StreamReader::new(lines), write).await;
        let greeted = greeted.map_err(refused("start"))?;
        let (commands, mut events) =
            greeted.negotiate().await.map_err(refused("start"))?.into_parts();
        let (ended, migrations) = mpsc::channel(4);
        let commands = Arc::new(commands);
        let is_stopping = Arc::<AtomicBool>::default();
        let asker = Arc::downgrade(&commands);
        let was_asked = is_stopping.clone();
        // Reading events is also what delivers the answers to commands.
        tokio::spawn(async move {
            let mut inquiry = None;
            while let Some(Ok(event)) = events.next().await {
                if matches!(&event, qmp::Event::SHUTDOWN { data, .. } if data.guest) {
                    _ = halted.set(SHUT_DOWN);
                }
                if matches!(&event, qmp::Event::STOP { .. }) && !was_asked.load(Ordering::SeqCst) {
                    // The query has a task of its own, so that events are still read. There is one
                    // at a time, since QEMU may send any number of these events.
                    if inquiry.as_ref().is_none_or(JoinHandle::is_finished) {
                        inquiry = Some(tokio::spawn(ask_why(asker.clone(), halted.clone())));
                    }
                }
                let qmp::Event::MIGRATION { data, .. } = event else { continue };
                match data.status {
                    MigrationStatus::completed => _ = ended.try_send(true),
                    MigrationStatus::failed | MigrationStatus::cancelled => {
                        _ = ended.try_send(false)
                    }
                    _ => {}
                }
            }
        });
        Ok(Self { commands, is_stopping, incoming: None, migrations, dir: dir.to_owned() })
    }

    /// Call this once for each QEMU, since the settings outlast a connection.
    pub async fn configure(&mut self) -> Result<(), Error> {
        let capabilities = [MigrationCapability::x_ignore_shared, MigrationCapability::events]
            .map(|capability| MigrationCapabilityStatus { capability, state: true })
            .into();
        let configured = self.commands.execute(qmp::migrate_set_capabilities { capabilities });
        configured.await.map_err(refused("take its settings"))?;
        Ok(())
    }

    /// Ends a save that an earlier worker began, and says what the guest is doing.
    pub async fn recover(&mut self) -> Result<RunState, Error> {
        use MigrationStatus::{cancelled, completed, failed, none};
        let action = "say what it is doing";
        loop {
            let save = self.commands.execute(qmp::query_migrate {}).await;
            if let None | Some(none | completed | failed | cancelled) =
                save.map_err(refused(action))?.status
            {
                break;
            }
            self.commands.execute(qmp::migrate_cancel {}).await.map_err(refused(action))?;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let state = self.commands.execute(qmp::query_status {}).await.map_err(refused(action))?;
        Ok(state.status)
    }

    /// QEMU has the other end of `stream` under the number `theirs`.
    pub async fn expect_devices(&mut self, stream: UnixStream, theirs: i32) -> Result<(), Error> {
        self.incoming = Some(stream);
        let uri = Some(format!("fd:{theirs}"));
        let incoming = qmp::migrate_incoming { uri, channels: None, exit_on_error: None };
        self.commands.execute(incoming).await.map_err(refused("wait for a snapshot"))?;
        Ok(())
    }

    pub async fn load_devices(&mut self, state: &[u8]) -> Result<(), Error> {
        let action = "load the state of its devices";
        let mut stream = self.incoming.take().ok_or_else(|| refused(action)("it has a guest"))?;
        stream.write_all(state).await.map_err(refused(action))?;
        stream.shutdown().await.map_err(refused(action))?;
        self.migrated(action).await
    }

    pub async fn save_devices(&mut self) -> Result<Vec<u8>, Error> {
        let action = "save the state of its devices";
        // The end of an earlier worker's save must not be taken for the end of this one.
        while self.migrations.try_recv().is_ok() {}
        let path = self.dir.join(OUTGOING);
        _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path).and_then(|it| open_to_all(&path).map(|()| it));
        let listener = listener.context("listen for device state")?;
        let uri = Some(format!("unix:{OUTGOING}"));
        let migrate = qmp::migrate { uri, channels: None, detach: None, resume: None };
        self.commands.execute(migrate).await.map_err(refused(action))?;
        let receive = async move {
            let (stream, _) = listener.accept().await.map_err(refused(action))?;
            let mut state = Vec::with_capacity(512 << 10);
            stream.take(MAX_STATE_BYTES).read_to_end(&mut state).await.map_err(refused(action))?;
            if state.len() as u64 == MAX_STATE_BYTES {
                return Err(refused(action)("it is too large"));
            }
            Ok(state)
        };
        let mut receive = pin!(receive);
        let mut migrated = pin!(self.migrated(action));
        tokio::select! {
            // The migration's end is awaited even after a failure, or the next save would take it
            // for its own.
            state = &mut receive => {
                let ended = migrated.await;
                state.and_then(|state| ended.map(|()| state))
            }
            ended = &mut migrated => {
                ended?;
                receive.await
            }
        }
    }

    pub async fn stop(&mut self) -> Result<(), Error> {
        self.is_stopping.store(true, Ordering::SeqCst);
        let stopped = self.commands.execute(qmp::stop {}).await;
        self.is_stopping.store(false, Ordering::SeqCst);
        stopped.map(drop).map_err(refused("stop"))
    }

    pub async fn cont(&mut self) -> Result<(), Error> {
        // QEMU reports a migration complete just before it will take this command.
        let soon = ConstantBuilder::new().with_delay(Duration::from_millis(1)).with_max_times(1000);
        (|| self.commands.execute(qmp::cont {}))
            .retry(soon)
            .when(|error| matches!(error, qapi::ExecuteError::Qapi(_)))
            .await
            .map_err(refused("resume"))?;
        Ok(())
    }

    async fn migrated(&mut self, action: &'static str) -> Result<(), Error> {
        match self.migrations.recv().await {
            Some(true) => Ok(()),
            Some(false) => Err(refused(action)("the migration failed")),
            None => Err(refused(action)("its monitor closed")),
        }
    }
}

/// Asks why the guest has stopped unasked. When KVM fails, QEMU stops the guest and lives on. The
/// stop may also be an earlier worker's.
async fn ask_why(commands: Weak<Commands>, halted: Halted) {
    let Some(answer) = commands.upgrade().map(|it| it.execute(qmp::query_status {})) else {
        return;
    };
    if let Some(cause) = answer.await.ok().and_then(|state| cause_of_halt(state.status)) {
        _ = halted.set(cause);
    }
}

/// Why a guest in that state will never run again.
pub fn cause_of_halt(state: RunState) -> Option<&'static str> {
    match state {
        RunState::shutdown => Some(SHUT_DOWN),
        RunState::internal_error => Some("KVM could not go on running its guest"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tokio::io::{AsyncBufReadExt, BufReader};
    use tokio::sync::oneshot;

    use super::*;

    /// A QEMU that stops its guest unasked, and is then in that state.
    async fn stop_unasked(socket: UnixStream, status: &'static str, asked: oneshot::Sender<()>) {
        let (read, mut write) = socket.into_split();
        let mut send =
            async |it: Value| write.write_all(format!("{it}\n").as_bytes()).await.unwrap();
        let version = json!({"qemu": {"major": 7, "minor": 2, "micro": 0}, "package": ""});
        send(json!({"QMP": {"version": version, "capabilities": []}})).await;
        let mut commands = BufReader::new(read).lines();
        commands.next_line().await.unwrap();
        send(json!({"return": {}})).await;
        send(json!({"event": "STOP", "timestamp": {"seconds": 0, "microseconds": 0}})).await;
        assert!(commands.next_line().await.unwrap().unwrap().contains("query-status"));
        send(json!({"return": {"running": false, "status": status}})).await;
        asked.send(()).unwrap();
        commands.next_line().await.unwrap();
        send(json!({"return": {}})).await;
    }

    #[tokio::test]
    async fn a_guest_that_kvm_gave_up_on_has_halted_and_one_that_is_paused_has_not() {
        for (status, has_halted) in [("internal-error", true), ("paused", false)] {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let halted = Halted::default();
            let (asked, answered) = oneshot::channel();
            let qemu = tokio::spawn(stop_unasked(theirs, status, asked));
            let mut monitor = Monitor::open(ours, "".as_ref(), halted.clone()).await.unwrap();
            answered.await.unwrap();
            monitor.cont().await.unwrap();
            qemu.await.unwrap();
            assert_eq!(halted.get().is_some_and(|cause| cause.contains("KVM")), has_halted);
        }
    }
}
