//! Drives QEMU over QMP. Device state travels as a migration stream with the memory left out.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use qapi::futures::{QapiService, QmpStreamTokio};
use qapi::qmp::{self, MigrationCapability, MigrationCapabilityStatus, MigrationStatus};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{SetOnce, mpsc};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use crate::jail::open_to_all;
use crate::{Error, MAX_STATE_BYTES, doing, refused};

/// In the VMM's folder, and in its jail.
const OUTGOING: &str = "run/save.sock";

/// A QEMU that has been taken over could send a line with no end.
const MAX_LINE_BYTES: usize = 64 << 10;

pub struct Monitor {
    commands: QapiService<QmpStreamTokio<OwnedWriteHalf>>,
    /// Set while it waits for a snapshot.
    incoming: Option<UnixStream>,
    /// Whether each migration that has ended completed.
    migrations: mpsc::Receiver<bool>,
    dir: PathBuf,
}

impl Monitor {
    /// Returns once QEMU has built its machine. `halted` is set if the guest ever shuts down.
    pub async fn open(
        socket: UnixStream,
        dir: &Path,
        halted: Arc<SetOnce<()>>,
    ) -> Result<Self, Error> {
        let (read, write) = socket.into_split();
        let lines = FramedRead::new(read, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
        let lines = lines.map_ok(|line| Bytes::from(line + "\n")).map_err(std::io::Error::other);
        let greeted = QmpStreamTokio::open_split(StreamReader::new(lines), write).await;
        let greeted = greeted.map_err(refused("start"))?;
        let (commands, mut events) =
            greeted.negotiate().await.map_err(refused("start"))?.into_parts();
        let (ended, migrations) = mpsc::channel(4);
        // Reading events is also what delivers the answers to commands.
        tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                if matches!(&event, qmp::Event::SHUTDOWN { data, .. } if data.guest) {
                    _ = halted.set(());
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
        Ok(Self { commands, incoming: None, migrations, dir: dir.to_owned() })
    }

    /// Once for each QEMU: the settings outlast a connection.
    pub async fn configure(&mut self) -> Result<(), Error> {
        let capabilities = [MigrationCapability::x_ignore_shared, MigrationCapability::events]
            .map(|capability| MigrationCapabilityStatus { capability, state: true })
            .into();
        let configured = self.commands.execute(qmp::migrate_set_capabilities { capabilities });
        configured.await.map_err(refused("take its settings"))?;
        Ok(())
    }

    /// Ends a save that an earlier worker began, and says what the guest is doing.
    pub async fn recover(&mut self) -> Result<qmp::RunState, Error> {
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
        // The end of an earlier worker's save is not this one's.
        while self.migrations.try_recv().is_ok() {}
        let path = self.dir.join(OUTGOING);
        _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path).and_then(|it| open_to_all(&path).map(|()| it));
        let listener = listener.map_err(doing("listen for device state"))?;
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
        let (mut receive, mut migrated) = (pin!(receive), pin!(self.migrated(action)));
        tokio::select! {
            // Its end is awaited even after a failure, or the next save would take it for its own.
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
        self.commands.execute(qmp::stop {}).await.map_err(refused("stop"))?;
        Ok(())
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
