//! `reach setup`

use std::process::ExitCode;

use super::{options::Place, output};
use crate::nats_program::ProgramOptions;

#[derive(clap::Args)]
pub struct Setup {
    #[command(flatten)]
    program: ProgramOptions,
}

impl Setup {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let program = self.program.find_or_fetch(&place.data_dir()?.program_folders()).await?;
        eprintln!("`reach up` will run nats-server {}.", program.version);
        output::line(std::path::absolute(program.path)?.display())?;
        Ok(ExitCode::SUCCESS)
    }
}
