//! `reach ready`

use std::process::ExitCode;

use super::options::{ClientOptions, Place};

#[derive(clap::Args)]
pub struct Ready {
    #[command(flatten)]
    client: ClientOptions,
}

impl Ready {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        self.client.client(place)?.ready().await?;
        Ok(ExitCode::SUCCESS)
    }
}
