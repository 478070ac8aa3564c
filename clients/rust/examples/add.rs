use reach_client::Client;
use serde_json::{Value, json};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), reach_client::Error> {
    let sum: Value = Client::from_env()?.call("add", &json!({"a": 1, "b": 2})).await?;
    println!("{sum}");
    Ok(())
}
