//! `reach up`

use std::{net::SocketAddr, process::ExitCode};

use clap::builder::FalseyValueParser;

use super::{
    options::{DEFAULT_LISTEN, Place},
    serving::{SidecarOptions, StopSignals, socket_address},
    token::revoke_made_by,
};
use crate::{
    bus::{Login, managed::ManagedServer},
    nats_program::ProgramOptions,
};

#[derive(clap::Args)]
pub struct Up {
    /// Open the private NATS server to other machines, with TLS and a password. `reach invite` lets them in
    #[arg(long, env = "REACH_NATS_LISTEN", value_name = "ADDR", value_parser = socket_address, conflicts_with_all = ["urls", "join"])]
    nats_listen: Option<SocketAddr>,
    /// Give the private NATS server a new password and certificate, which ends every join string and the tokens made with one
    #[arg(long, env = "REACH_REVOKE_INVITATIONS", value_parser = FalseyValueParser::new(), conflicts_with_all = ["urls", "join"])]
    revoke_invitations: bool,
    #[command(flatten)]
    sidecar: SidecarOptions,
    #[command(flatten)]
    program: ProgramOptions,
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
                let (options, kept) = (self.program.clone(), place.data_dir()?.program_folders());
                let program = async move { Ok(options.find_or_fetch(&kept).await?.path) };
                let (broker, server) =
                    ManagedServer::start_or_join(place.data_dir()?.server_folder(), program, self.nats_listen).await?;
                (broker, Some(server))
            }
        };
        let serving = async {
            let mut signals = StopSignals::listen()?;
            if self.revoke_invitations {
                revoke_made_by(&broker, place, None).await?;
            }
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
