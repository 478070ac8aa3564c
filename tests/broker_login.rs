//! Every way to log in to NATS.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use nkeys::KeyPair;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa};

use crate::support::*;

async fn logs_in(workspace: &Workspace, flags: &[&str], secret: &str) {
    let sidecar = workspace.up(&[&["--log-level", "debug"], flags].concat()).await;
    // Other commands borrow the login through the data folder.
    workspace.reach(&["token", "a"]).await.ok();
    assert!(!sidecar.process.log().contains(secret));
}

async fn refusal(workspace: &Workspace, flags: &[&str]) -> String {
    workspace.reach(&[&["up", "--listen", "127.0.0.1:0"], flags].concat()).await.failure()
}

#[tokio::test]
async fn a_password_or_token_works_as_a_flag_or_in_the_url_and_is_never_shown() {
    let workspace = Workspace::new();
    let nats = Nats::start("authorization { user: ann, password: \"p@ss/w0rd\" }").await;
    let at = |login: &str, nats: &Nats| format!("nats://{login}@127.0.0.1:{}", nats.port);
    logs_in(&workspace, &["--nats", &at("ann:p%40ss%2Fw0rd", &nats)], "w0rd").await;
    logs_in(&workspace, &["--nats", &nats.url(), "--nats-user", "ann", "--nats-password", "p@ss/w0rd"], "w0rd").await;
    let message = refusal(&workspace, &["--nats", &at("ann:wr0ng", &nats)]).await;
    assert!(message.contains("credentials") && !message.contains("wr0ng"), "{message}");

    let nats = Nats::start("authorization { token: t0ken }").await;
    logs_in(&workspace, &["--nats", &at("t0ken", &nats)], "t0ken").await;
    logs_in(
        &workspace,
        &["--nats", &format!("127.0.0.1:{},{}", free_port(), nats.url()), "--nats-token", "t0ken"],
        "t0ken",
    )
    .await;
}

#[tokio::test]
async fn an_nkey_works_from_a_file() {
    let (workspace, user) = (Workspace::new(), KeyPair::new_user());
    let nats = Nats::start(&format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key())).await;
    workspace.write("user.nk", user.seed().unwrap() + "\n");

    logs_in(&workspace, &["--nats", &nats.url(), "--nats-nkey", "user.nk"], &user.seed().unwrap()).await;
    assert_mentions(&refusal(&workspace, &["--nats", &nats.url(), "--nats-nkey", "absent.nk"]).await, "--nats-nkey");
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, claims: Value) -> String {
    let encode = |part: Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
    let claims = json!({"iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": with(claims, json!({"version": 2}))});
    let signed = format!("{}.{}", encode(json!({"typ": "JWT", "alg": "ed25519-nkey"})), encode(claims));
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[tokio::test]
async fn a_creds_file_works() {
    let (operator, system, account, user) =
        (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_account(), KeyPair::new_user());
    let unlimited = json!({"subs": -1, "data": -1, "payload": -1});
    let limits = with(
        unlimited.clone(),
        json!({"conn": -1, "disk_storage": -1, "mem_storage": -1, "streams": -1, "consumer": -1}),
    );
    let nats = Nats::start(&format!(
        "operator: {}\nsystem_account: {system_key}\nresolver: MEMORY\nresolver_preload {{ {system_key}: {}, {}: {} }}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        jwt(&operator, &system, json!({"type": "account"})),
        account.public_key(),
        jwt(&operator, &account, json!({"type": "account", "limits": limits})),
        system_key = system.public_key(),
    ))
    .await;
    let block = |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
    let workspace = Workspace::new();
    let user_jwt = jwt(&account, &user, with(unlimited, json!({"type": "user"})));
    workspace.write("user.creds", block("NATS USER JWT", user_jwt) + &block("USER NKEY SEED", user.seed().unwrap()));

    logs_in(&workspace, &["--nats", &nats.url(), "--nats-creds", "user.creds"], &user.seed().unwrap()).await;
}

/// Writes `NAME-ca.pem`, and `NAME.pem` with `NAME.key` for 127.0.0.1, signed by it.
/// One whose name starts with `old` has expired.
fn issue_certificate(workspace: &Workspace, name: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let mut fields = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    if name.starts_with("old") {
        fields.not_after = rcgen::date_time_ymd(2020, 1, 1);
    }
    let certificate = fields.signed_by(&key, &authority).unwrap();
    workspace.write(&format!("{name}-ca.pem"), authority.pem());
    workspace.write(&format!("{name}.pem"), certificate.pem());
    workspace.write(&format!("{name}.key"), key.serialize_pem());
}

#[tokio::test]
async fn mutual_tls_works_and_a_stranger_is_not_trusted() {
    let workspace = Workspace::new();
    ["server", "client"].iter().for_each(|name| issue_certificate(&workspace, name));
    let [cert, key, ca] = ["server.pem", "server.key", "client-ca.pem"].map(|name| workspace.path(name));
    let nats =
        Nats::start(&format!("tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}")).await;
    let url = format!("tls://127.0.0.1:{}", nats.port);
    let trusting = |ca| ["--nats", &url, "--nats-ca", ca, "--nats-cert", "client.pem", "--nats-key", "client.key"];

    logs_in(&workspace, &trusting("server-ca.pem"), "PRIVATE KEY").await;
    assert_mentions(&refusal(&workspace, &trusting("client-ca.pem")).await, "certificate");
}

#[tokio::test]
async fn an_expired_certificate_on_either_side_stops_the_start_and_is_named() {
    let workspace = Workspace::new();
    for (server, client) in [("old-server", "client"), ("server", "old-client")] {
        [server, client].iter().for_each(|name| issue_certificate(&workspace, name));
        let file = |name: &str, ending: &str| workspace.path(&format!("{name}{ending}")).display().to_string();
        let (cert, key, ca) = (file(server, ".pem"), file(server, ".key"), file(client, "-ca.pem"));
        let nats =
            Nats::start(&format!("tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}"))
                .await;
        let (ca, cert, key) = (file(server, "-ca.pem"), file(client, ".pem"), file(client, ".key"));
        let message =
            refusal(&workspace, &["--nats", &nats.url(), "--nats-ca", &ca, "--nats-cert", &cert, "--nats-key", &key])
                .await;
        assert_mentions(&message.to_lowercase(), "expired");
    }
}

#[tokio::test]
async fn an_opened_server_takes_only_a_whole_join_string_for_its_mesh_which_no_agent_inherits() {
    let (laptop, server, address) = (Workspace::new(), Workspace::new(), format!("127.0.0.1:{}", free_port()));
    let mut closed = laptop.up(&[]).await;
    let token = laptop.reach(&["token", "ann"]).await.ok();
    assert_mentions(&laptop.reach(&["invite"]).await.failure(), "--nats-listen");
    assert_mentions(&refusal(&laptop, &["--nats-listen", &address]).await, "stop it first");
    closed.process.terminate().await;

    let _open = laptop.up(&["--nats-listen", &address]).await;
    let join = laptop.reach(&["invite"]).await.ok();
    let wrapped = format!("{}\n {}\n", &join[..60], &join[60..]);
    assert_eq!(server.up(&["--join", &wrapped]).await.with_token(&token).get("/v1/status").await.ok()["caller"], "ann");
    assert_mentions(&refusal(&server, &["--nats", &address]).await, "certificate");
    assert_mentions(&refusal(&server, &["--join", &join[..join.len() - 9]]).await, "cut short");
    assert_mentions(&refusal(&server, &["--join", &join, "--mesh", "other"]).await, "add --mesh default");
    server.write("agent.yaml", "name: nosy");
    let mut run = server.command(&["run", "agent.yaml", "--", "env"]);
    run.env("REACH_JOIN", &join);
    assert!(!Workspace::output(run).await.ok().contains(&join));
}

const TLS_AGENT: &str = r#"
import http.server, ssl, sys
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.BaseHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("agent.pem", "agent.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"#;

#[tokio::test]
async fn an_https_endpoint_is_called_only_if_its_certificate_is_trusted() {
    let (mesh, port) = (Mesh::start().await, free_port().to_string());
    issue_certificate(&mesh, "agent");
    let _agent = Process::spawn(
        std::process::Command::new("python3").args(["-c", TLS_AGENT, &port]).current_dir(mesh.path(".")),
    );
    let mut command = mesh.command(&["up", "--nats", &mesh.nats.url()]);
    command.env("SSL_CERT_FILE", "agent-ca.pem");
    let (trusting, wary) = (Sidecar::start(command).await, mesh.sidecar().await);
    let manifest = |id| json!({"name": id, "endpoint": format!("https://127.0.0.1:{port}")}).to_string();
    trusting.post("/v1/register", manifest("trusted")).await.ok();
    wary.post("/v1/register", manifest("doubted")).await.ok();

    // This server knows no POST, and says so itself.
    wary.post("/v1/call?target=trusted", "").await.is(501);
    wary.post("/v1/call?target=doubted&timeout=1", "").await.error_mentioning(503, "agent_unreachable", "certificate");
}
