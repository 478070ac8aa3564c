//! Folders as agents, and projects of them.

use std::fs;

use crate::support::*;

async fn serve(lab: &Lab, folder: &str, script: &str) -> Process {
    let run = Process::spawn(&mut lab.mesh.command(&["run", folder, "--exec", "--", "sh", "-c", script]));
    until("it has registered", async || run.log().contains("registered")).await;
    run
}

async fn manifest(lab: &Lab, id: &str) -> Value {
    lab.until_live_instances(id, 1).await;
    lab.get(&format!("/v1/agents/{id}")).await.ok()["manifest"].take()
}

#[tokio::test]
async fn front_matter_loads_as_people_write_it() {
    let lab = Lab::start().await;
    let cases = [
        ("crlf", "---\r\nname: Ann\r\ndescription: Reads.\r\n---\r\nText\r\n", "Ann", "Reads."),
        ("bom", "\u{feff}---\nname: Ann\ndescription: Reads.\n---\n", "Ann", "Reads."),
        (
            "colon",
            "---\ndescription: Use when: it is late,\n  or when: not\nargument-hint: [a] [b]\n---\n",
            "colon",
            "Use when: it is late, or when: not",
        ),
        (
            "folded",
            "---\nname: 2024\ndescription: >\n  Two\n  lines.\ntools: [a, b]\nallowed-tools: Bash(x *), Read\n---\n",
            "2024",
            "Two lines.",
        ),
        ("rule", "\n---\ndescription: First.\n---\nText\n---\ndescription: Second.\n---\n", "rule", "First."),
        ("mac", "---\rname: Ann\rdescription: Reads.\r---\r", "Ann", "Reads."),
        ("hash", "---\nname: [TODO]\ntags: a\ntags: b\ndescription: Ranks #1 here\n---\n", "[TODO]", "Ranks #1 here"),
        ("bare", "# Title\n\nYou review\npapers.\n\n---\nMore.\n", "bare", "You review papers."),
    ];
    cases.iter().for_each(|(folder, text, ..)| lab.mesh.write(&format!("p/{folder}/SOUL.md"), text));
    lab.mesh.write("p/bare/CLAUDE.md", "Not this one.");
    lab.mesh.write("p/CLAUDE.md", "For all of them.");
    lab.mesh.write("p/文献 v1.0/GEMINI.md", "找论文");
    let _run = serve(&lab, "p", "true").await;
    for (folder, _, name, description) in cases {
        let manifest = manifest(&lab, &format!("p.{folder}")).await;
        assert_eq!(
            (&manifest["agent"]["name"], &manifest["capabilities"]),
            (&json!(name), &json!([{"name": folder, "description": description}]))
        );
    }
    until("all are there", async || lab.get("/v1/agents").await.ok()["agents"].as_array().unwrap().len() == 9).await;
}

#[tokio::test]
async fn a_broken_skill_is_named_with_its_line_and_a_broken_allow_list_never_opens_the_agent() {
    let lab = Lab::start().await;
    let ann = lab.sidecar.with_token(&lab.mesh.token("ann").await);
    lab.mesh.write("lit/AGENTS.md", "---\nallow_scope: {callers: [bob]}\n---\n");
    lab.mesh.write("lit/skills/a/SKILL.md", "---\nname: search\ndescription: Finds papers.\n---\n");
    lab.mesh.write("lit/notes/CLAUDE.md", "No agent.");
    lab.mesh.write("lit/skills/.old/SKILL.md", "No skill.");
    lab.mesh.write("lit/skills/cite/SKILL.md", "Cites them.");
    lab.mesh.write("lit/skills/torn/SKILL.md", "---\nname: torn\ndescription: x\nallow_scope:\n  calers: [ann]\n---\n");
    let run = serve(&lab, "lit", "echo $REACH_CAPABILITY in ${PWD##*/}").await;
    until("it is named", async || run.log().contains("skills/torn/SKILL.md: allow_scope at line 4")).await;
    assert_eq!(
        manifest(&lab, "lit").await["capabilities"],
        json!([{"name": "search", "description": "Finds papers."}, {"name": "cite", "description": "Cites them."}])
    );
    assert_eq!(lab.mesh.reach(&["call", "cite"]).await.ok(), "cite in lit");

    let broken = [
        ("---\nallow_scope: {callers: [bob\n---\n", "line"),
        ("---\nallow-scope: {callers: [bob]}\n---\n", "at line 2 must be allow_scope"),
        ("---\nname: x\n  allow_scope: {callers: [bob]}\n---\n", "at line 3 must be allow_scope"),
        ("---\nallow_scope:\n  # callers: [bob]\n---\n", "allow_scope at line 2"),
        ("---\nallow_scope: {callers: [bob]}\n", "no closing"),
        ("---\nname: x\n---\nallow-scope: {callers: [bob]}\n", "at line 4 counts only"),
        ("---\nallow_scope:\n  rate_limit: 5/s\ncallers: [bob]\n---\n", "callers at line 4"),
        ("# Title\n---\nallow_scope: {callers: [bob]}\n---\n", "at the very top"),
    ];
    for (text, cause) in broken {
        let told = run.log().lines().count();
        lab.mesh.write("lit/AGENTS.md", text);
        assert_mentions(&lab.mesh.reach(&["run", "lit", "--exec", "--", "true"]).await.failure(), cause);
        until("the edit is refused", async || run.log().lines().count() > told).await;
        ann.call("lit", json!("")).await.error(403, "caller_not_allowed");
    }
    lab.mesh.write("lit/AGENTS.md", "");
    until("the empty file is named", async || run.log().contains("AGENTS.md is empty")).await;
    ann.call("lit", json!("")).await.error(403, "caller_not_allowed");

    lab.mesh.write("lit/clone/SOUL.md", "");
    lab.mesh.write("lit/AGENTS.md", "---\nallow_scope: {callers: [ann]}\n---\n");
    until("the edit counts", async || ann.call("lit", json!("")).await.status == 200).await;
}

#[tokio::test]
async fn two_projects_agents_never_mix_and_folders_come_and_go() {
    let lab = Lab::start().await;
    for folder in ["moss/lead", "moss/literature", "moss.v2/lead", "moss.v2/literature", "copy/moss/other"] {
        lab.mesh.write(&format!("{folder}/SOUL.md"), "");
    }
    lab.mesh.write("moss/literature/SOUL.md", "---\nallow_scope: {callers: [lead]}\n---\n");
    let script = format!(
        "whom=$(cat); if [ -n \"$whom\" ]; then {} call $whom ''; else echo $REACH_AGENT_ID for $REACH_SENDER; fi",
        env!("CARGO_BIN_EXE_reach")
    );
    let _runs = join_all(["moss", "moss.v2"].map(|project| serve(&lab, project, &script))).await;
    lab.until_providers("literature", 2).await;
    for project in ["moss", "moss-v2"] {
        assert_eq!(
            lab.mesh.reach(&["call", &format!("{project}.lead"), "literature"]).await.ok(),
            format!("{project}.literature for {project}.lead")
        );
    }
    assert_mentions(
        &lab.mesh.reach(&["call", "moss.lead", "moss-v2.literature"]).await.failure(),
        "caller_not_allowed",
    );
    assert_mentions(&lab.mesh.reach(&["run", "copy/moss", "--exec", "--", "true"]).await.failure(), "another --name");

    lab.mesh.write("moss/writer/skills/draft/SKILL.md", "");
    fs::remove_dir_all(lab.mesh.path("moss/literature")).unwrap();
    lab.until_providers("draft", 1).await;
    lab.until_providers("literature", 1).await;
}

#[tokio::test]
async fn in_the_example_project_a_coordinator_calls_literature_then_experiments_which_runs_a_job() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&["--allow", "research.experiments"]).await;
    let project = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/research");
    let mut command = lab.mesh.command(&["run", project, "--exec", "--", "sh", "act.sh"]);
    command.env("PATH", format!("{}:{}", env!("CARGO_BIN_EXE_reach").trim_end_matches("/reach"), lab.search_path()));
    let _run = Process::spawn(&mut command);
    lab.until_providers("search-papers", 1).await;
    let reply = lab.mesh.reach(&["call", "research.coordinator", "hidden layer", "--json"]).await.json();
    let report = reply["reply"].as_str().unwrap();
    assert!(report.contains("closed region") && report.contains(r#"{"hidden": 8, "accuracy": 0.9"#), "{report}");
    let tree = lab.mesh.reach(&["trace", reply["trace_id"].as_str().unwrap()]).await.ok();
    ["  research.coordinator → research.literature", "    research.experiments → job"]
        .iter()
        .for_each(|line| assert_mentions(&tree, line));
}

#[tokio::test]
async fn two_agents_that_would_wait_for_each_other_are_told_so() {
    let lab = Lab::start().await;
    ["p/a/SOUL.md", "p/b/SOUL.md"].iter().for_each(|file| lab.mesh.write(file, ""));
    let script = format!(
        "whom=$(cat); touch begun; [ -z \"$whom\" ] && exit; until [ -e ../$whom/begun ]; do sleep 0.02; done; {} call $whom ''",
        env!("CARGO_BIN_EXE_reach")
    );
    let _run = serve(&lab, "p", &script).await;
    lab.until_live_instances("p.b", 1).await;

    let (a, b) = tokio::join!(lab.call("p.a", json!("b")), lab.call("p.b", json!("a")));

    let (served, refused) = if a.status == 200 { (a, b) } else { (b, a) };
    served.ok();
    assert_mentions(&refused.text(), "takes one call at a time");
}

#[tokio::test]
async fn a_folder_that_is_served_twice_has_one_run_at_a_time() {
    let lab = Lab::start().await;
    lab.mesh.write("lone/SOUL.md", "");
    let script = "mkdir busy && sleep 0.1 && rmdir busy";
    let _runs = [serve(&lab, "lone", script).await, serve(&lab, "lone", script).await];
    lab.until_live_instances("lone", 2).await;

    for answer in join_all((0..8).map(|_| lab.call("lone", json!("")))).await {
        answer.ok();
    }
}

#[tokio::test]
async fn a_file_that_is_empty_at_the_start_opens_nothing() {
    let workspace = Workspace::new();
    let sidecar = workspace.up(&[]).await;
    let run = ["run", "keeper", "--exec", "--", "cat"];
    workspace.write("keeper/SOUL.md", "---\nallow_scope: {callers: [ann]}\n---\n");
    workspace.write("keeper/skills/read/SKILL.md", "Reads.");
    workspace.write("keeper/skills/pay/SKILL.md", " \n");
    let mut first = Process::spawn(&mut workspace.command(&run));
    sidecar.until_live_instances("keeper", 1).await;
    let ann = sidecar.with_token(&workspace.reach(&["token", "ann"]).await.ok());
    ann.route(json!({"capability": "read"})).await.ok();
    ann.route(json!({"capability": "pay"})).await.error(403, "caller_not_allowed");
    assert_mentions(&first.log(), "pay/SKILL.md is empty");
    first.terminate().await;

    workspace.write("keeper/SOUL.md", "");
    workspace.write("keeper/skills/pay/SKILL.md", "Pays.");
    assert_mentions(&workspace.reach(&run).await.failure(), "SOUL.md is empty");
}
