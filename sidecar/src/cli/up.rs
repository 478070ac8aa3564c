//! `reach up`

use std::{net::SocketAddr, path::PathBuf, process::ExitCode};

use clap::builder::FalseyValueParser;

use super::{
    options::{DEFAULT_LISTEN, Place},
    serving::{SidecarOptions, StopSignals, socket_address},
};
use crate::bus::{Login, managed::ManagedServer};

#[derive(clap::Args)]
pub struct Up {
    /// The nats-server program to run [default: the one on PATH]
    #[arg(long, env = "REACH_NATS_SERVER", value_name = "PATH")]
    nats_server: Option<PathBuf>,
    /// Open the private NATS server to other machines, with TLS and a password. `reach invite` lets them in
    #[arg(long, env = "REACH_NATS_LISTEN", value_name = "ADDR", value_parser = socket_address, conflicts_with_all = ["urls", "join"])]
    nats_listen: Option<SocketAddr>,
    /// Give the private NATS server a new password and certificate, which ends every join string
    #[arg(long, env = "REACH_REVOKE_INVITATIONS", value_parser = FalseyValueParser::new(), conflicts_with_all = ["urls", "join"])]
    revoke_invitations: bool,
    #[command(flatten)]
    sidecar: SidecarOptions,
}

impl Up {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let prepared = self.sidecar.prepare(DEFAULT_LISTEN)?;
        let (broker, server) = match self.sidecar.broker.is_given() {
            true => (self.sidecar.broker.clone(), None),
            false => {
                if self.revoke_invitations {
                    Login::forget(&place.data_dir()?.server_folder())?;
                }
                let (broker, server) =
                    ManagedServer::start_or_join(place.data_dir()?.server_folder(), self.nats_server, self.nats_listen)
                        .await?;
                (broker, Some(server))
            }
        };
        let serving = async {
            let mut signals = StopSignals::listen()?;
            let sidecar = self.sidecar.start(prepared, broker, place, true).await?;
            signals.next().await;
            self.sidecar.stop(sidecar, &mut signals).await;
            Ok(ExitCode::SUCCESS)
        };
        let outcome = serving.await;
        if let Some(server) = server {
            server.stop().await;
        }
        outcome
    }
}
