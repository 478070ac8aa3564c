//! Makes the JSON Schema and OpenAPI files from the types.

use std::collections::BTreeMap;

use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};
use strum::VariantArray;

use crate::{manifest::describe_both_forms, *};

/// Each generated file, by name.
pub fn files() -> [(&'static str, Value); 5] {
    [
        ("manifest.schema.json", manifest_schema()),
        ("call.schema.json", schemars::schema_for!(CallRequest).to_value()),
        ("job.schema.json", schemars::schema_for!(JobRequest).to_value()),
        ("error.schema.json", schemars::schema_for!(ErrorBody).to_value()),
        ("openapi.json", openapi()),
    ]
}

fn manifest_schema() -> Value {
    let mut generator = SchemaGenerator::default();
    generator.subschema_for::<Manifest>();
    let mut definitions = generator.take_definitions(true);
    let forms = describe_both_forms(&definitions);
    definitions.retain(|name, _| name != "Manifest" && name != "Agent");
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Agent-Reach manifest",
        "anyOf": forms["anyOf"],
        "$defs": definitions,
    })
}

fn openapi() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut api = Api { generator: settings.into_generator(), paths: json!({}) };
    describe_calls(&mut api);
    describe_registry(&mut api);
    describe_tasks(&mut api);
    describe_jobs(&mut api);
    describe_history(&mut api);
    describe_probes(&mut api);

    let error = api.json::<ErrorBody>();
    let mut schemas = api.generator.take_definitions(true);
    schemas.insert("WrittenManifest".into(), describe_both_forms(&schemas));
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Agent-Reach sidecar", "version": env!("CARGO_PKG_VERSION")},
        "security": [{}, {"token": []}],
        "paths": api.paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "responses": {"Error": {"description": error_codes(), "content": error}},
            "schemas": schemas,
        },
    })
}

fn describe_calls(api: &mut Api) {
    let any = json!({"*/*": {"schema": {}}});
    let envelope = api.json::<CallRequest>();
    api.operation("post", "/v1/route", "Call an agent with a JSON envelope")
        .body(envelope)
        .answers::<Reply>(200)
        .answers::<TaskView>(202);
    api.operation("post", "/v1/call", "Call an agent with any body, and stream its answer back")
        .query::<CallRequest>()
        .body(any.clone())
        .answers_with("default", "The agent's own status, content type and body", any);
}

fn describe_registry(api: &mut Api) {
    let manifest = json!({"application/json": {"schema": {"$ref": "#/components/schemas/WrittenManifest"}}});
    api.operation("post", "/v1/register", "Register an agent, or replace its manifest")
        .body(manifest)
        .answers::<Registered>(200);
    api.operation("post", "/v1/agents/{id}/heartbeat", "Renew a lease")
        .query::<HeartbeatQuery>()
        .answers::<Renewed>(200);
    api.operation("get", "/v1/agents", "List agents").query::<AgentsQuery>().answers::<Agents>(200);
    api.operation("get", "/v1/agents/{id}", "Show one agent").answers::<AgentView>(200);
    api.operation("delete", "/v1/agents/{id}", "Leave the mesh").query::<LeaveQuery>().answers_with(
        "204",
        "Done",
        json!({}),
    );
    api.operation("get", "/v1/discover", "Find providers of a capability")
        .query::<DiscoverQuery>()
        .answers::<Discovered>(200);
}

fn describe_tasks(api: &mut Api) {
    api.operation("get", "/v1/tasks", "List the caller's tasks").query::<TasksQuery>().answers::<TaskPage>(200);
    api.operation("get", "/v1/tasks/{id}", "Show a task, or wait for it to settle")
        .query::<TaskQuery>()
        .answers::<TaskView>(200);
    api.operation("get", "/v1/tasks/{id}/events", "Follow a task's states and output; resumable by Last-Event-ID")
        .answers_with("200", "Server-sent events", json!({"text/event-stream": {}}));
    api.operation("post", "/v1/tasks/{id}/cancel", "Stop a task that has not settled").answers::<TaskView>(200);
    api.operation("post", "/v1/tasks/{id}/retry", "Run a failed or cancelled task again").answers::<TaskView>(200);
}

fn describe_jobs(api: &mut Api) {
    let (job, allocation) = (api.json::<JobRequest>(), api.json::<AllocationRequest>());
    let bytes = || json!({"application/octet-stream": {}});
    api.operation("post", "/v1/bundles", "Upload a folder as a tar archive, gzipped or not")
        .body(bytes())
        .answers::<Bundle>(200);
    api.operation("post", "/v1/jobs", "Submit a job").body(job).answers::<JobView>(202);
    api.operation("get", "/v1/jobs", "List the caller's jobs").query::<JobsQuery>().answers::<JobPage>(200);
    api.operation("get", "/v1/jobs/{id}", "Show a job, or wait for it to end")
        .query::<TaskQuery>()
        .answers::<JobView>(200);
    api.operation("post", "/v1/jobs/{id}/cancel", "Stop a job").answers::<JobView>(200);
    api.operation("get", "/v1/jobs/{id}/logs", "Read or follow a job's output").query::<LogsQuery>().answers_with(
        "200",
        "The bytes",
        bytes(),
    );
    api.operation("get", "/v1/jobs/{id}/artifacts", "List a job's artifacts").answers::<Artifacts>(200);
    api.operation("get", "/v1/jobs/{id}/artifacts/{path}", "Download an artifact").answers_with(
        "200",
        "The file",
        bytes(),
    );
    api.operation("get", "/v1/workers", "List the live workers").answers::<Workers>(200);
    api.operation("get", "/v1/gpus", "List their GPUs").answers::<Gpus>(200);
    api.operation("post", "/v1/gpus/allocate", "Hold GPUs for a process started elsewhere")
        .body(allocation)
        .answers::<Allocation>(200);
}

fn describe_history(api: &mut Api) {
    let rating = api.json::<Rating>();
    api.operation("get", "/v1/calls", "Search the caller's calls of the last 7 days")
        .query::<CallsQuery>()
        .answers::<CallPage>(200);
    api.operation("get", "/v1/traces/{id}", "Show a call tree").query::<TraceQuery>().answers::<Trace>(200);
    api.operation("post", "/v1/traces/{id}/cancel", "Stop every call, task and job of a tree")
        .query::<TraceQuery>()
        .answers::<Trace>(200);
    api.operation("post", "/v1/ratings", "Rate a finished call, once").body(rating).answers::<Rating>(200);
}

fn describe_probes(api: &mut Api) {
    let code = api.json::<SignIn>();
    api.operation("post", "/v1/links", "Make the code of a link to the dashboard").answers::<SignIn>(200);
    api.operation("post", "/v1/sessions", "Exchange that code for a session").body(code).answers::<Session>(200);
    api.operation("delete", "/v1/sessions", "End the session that is sent").answers_with("204", "Done", json!({}));
    api.operation("get", "/v1/status", "The sidecar's version, mesh and broker").answers::<Status>(200);
    api.operation("get", "/healthz", "Whether the process is alive").answers::<Health>(200);
    api.operation("get", "/readyz", "Whether the sidecar can route calls").query::<ReadyQuery>().answers::<Health>(200);
    api.operation("get", "/metrics", "Prometheus metrics").answers_with("200", "OK", json!({"text/plain": {}}));
    api.operation("get", "/openapi.json", "This document").answers_with("200", "OK", json!({"application/json": {}}));
}

fn error_codes() -> String {
    let mut by_status = BTreeMap::<_, Vec<_>>::new();
    for code in ErrorCode::VARIANTS {
        by_status.entry(code.class().1).or_default().push(code.as_str());
    }
    let lines: Vec<_> = by_status.iter().map(|(status, codes)| format!("{status}: {}", codes.join(", "))).collect();
    lines.join(". ")
}

struct Api {
    generator: SchemaGenerator,
    paths: Value,
}

impl Api {
    fn json<T: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.generator.subschema_for::<T>()}})
    }

    fn operation(&mut self, method: &'static str, path: &'static str, summary: &str) -> Operation<'_> {
        let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let in_path =
            names.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let error = json!({"$ref": "#/components/responses/Error"});
        self.paths[path][method] = json!({
            "summary": summary,
            "parameters": Vec::from_iter(in_path),
            "responses": {"4XX": error, "5XX": error},
        });
        Operation { api: self, method, path }
    }
}

struct Operation<'a> {
    api: &'a mut Api,
    method: &'static str,
    path: &'static str,
}

impl Operation<'_> {
    fn field(&mut self, name: &str) -> &mut Value {
        &mut self.api.paths[self.path][self.method][name]
    }

    fn query<T: JsonSchema>(mut self) -> Self {
        let schema = T::json_schema(&mut self.api.generator).to_value();
        let fields = schema["properties"].as_object().into_iter().flatten().filter(|(name, _)| *name != "payload");
        if let Value::Array(parameters) = self.field("parameters") {
            parameters.extend(fields.map(|(name, schema)| json!({"name": name, "in": "query", "schema": schema})));
        }
        self
    }

    fn body(mut self, content: Value) -> Self {
        *self.field("requestBody") = json!({"content": content});
        self
    }

    fn answers<T: JsonSchema>(self, status: u16) -> Self {
        let content = self.api.json::<T>();
        self.answers_with(&status.to_string(), &T::schema_name(), content)
    }

    fn answers_with(mut self, status: &str, description: &str, content: Value) -> Self {
        self.field("responses")[status] = json!({"description": description, "content": content});
        self
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::Path};

    #[test]
    fn generated_files_are_current() {
        for (name, document) in super::files() {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
            let expected = format!("{document:#}\n");
            if env::var_os("UPDATE_SCHEMAS").is_some() {
                fs::write(&path, &expected).unwrap();
            }
            assert!(fs::read_to_string(&path).unwrap() == expected, "{name} is out of date: run `make schemas`");
        }
    }
}
