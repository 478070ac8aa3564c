//! `reach ui`

use std::process::ExitCode;

use super::{
    options::{ClientOptions, Place},
    output,
};

#[derive(clap::Args)]
pub struct Ui {
    #[command(flatten)]
    client: ClientOptions,
}

impl Ui {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let link = output::or_json_error(self.client.client(place)?.dashboard_link().await, self.client.json)?;
        eprintln!("This link works once, within five minutes:");
        if self.client.json { output::json(&serde_json::json!({"url": link.as_str()})) } else { output::line(link) }
            .map(|()| ExitCode::SUCCESS)
    }
}
