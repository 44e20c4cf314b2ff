//! Generates `openapi.json` from the types that the routes take and give, and fails while that file is stale.
//!
//! To write it anew, run this test with `UPDATE_OPENAPI=1`, and then `npm run types` in `web-ui`.

use std::path::Path;
use std::{env, fs};

use bucketline_core::{LogRecord, PlanRecord, PolicyInfo, Preview, StepRecord, SwapRecord, SwapRequest};
use bucketline_telemetry::{Norms, Status, Summary, Tick};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::queries::{
    EventsQuery, HistoryQuery, NoQuery, NormsQuery, PlanQuery, StepsQuery, SummaryQuery, UpdatesQuery,
};
use super::updates::Updates;
use crate::models::Listing;
use crate::refusal::ErrorBody;

const ABOUT: &str = "Timings and policies of a data-parallel job. Fields that end in _us are in microseconds. Later \
    releases may add routes, queries, fields, events and values of an enum.";

/// Chrome's trace format.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "the real one is serialised piece by piece")]
struct Trace {
    #[schemars(rename = "traceEvents")]
    trace_events: Vec<Map<String, Value>>,
}

fn list_routes(api: &mut Description) {
    let of_model = |route| format!("/api/v1/models/{{number}}/{route}");
    let swap_request = json!({"application/json": {"schema": reference("schemas", "SwapRequest")}});
    let events = "Server-sent events: plan, step or tick, skipped, incident, swap, fault, log, lost and end";

    api.get::<NoQuery, Vec<Listing>>("/api/v1/models", "listModels", "The wrapped models");
    api.get::<PlanQuery, PlanRecord>(&of_model("plan"), "getPlan", "A plan");
    api.get::<StepsQuery, Vec<StepRecord>>(&of_model("steps"), "listSteps", "Recent steps, oldest first");
    api.get::<HistoryQuery, Vec<Tick>>(&of_model("history"), "listTicks", "Recent ticks, oldest first");
    api.get::<SummaryQuery, Summary>(&of_model("summary"), "getSummary", "Figures and findings over recent steps");
    api.get::<NormsQuery, Vec<Norms>>(&of_model("norms"), "listNorms", "The ranks' gradient norms, oldest first");
    api.get::<NoQuery, Status>(&of_model("status"), "getStatus", "Where each rank is now");
    api.get_text::<EventsQuery>(&of_model("events"), "followEvents", events, "text/event-stream");
    api.get::<UpdatesQuery, Updates>(&of_model("updates"), "getUpdates", "The latest ticks and the status");
    api.get::<StepsQuery, Trace>(&of_model("trace"), "getTrace", "Recent steps as a trace for Perfetto");
    api.get::<NoQuery, Vec<SwapRecord>>(&of_model("swaps"), "listSwaps", "The history of swaps, oldest first");
    api.get::<NoQuery, Vec<LogRecord>>(&of_model("log"), "listLogLines", "The guests' last lines, oldest first");
    let summary = "The plan that a swap would give; nothing changes";
    api.send::<Preview>("post", &of_model("preview"), "previewSwap", summary, &swap_request);
    api.send::<SwapRecord>("put", &of_model("policy"), "proposeSwap", "Queues a swap", &swap_request);
    let summary = "The built-in policies and the latest uploads";
    api.get::<NoQuery, Vec<PolicyInfo>>("/api/v1/policies", "listPolicies", summary);
    let (summary, wasm) = ("Compiles and keeps a component; no model changes", json!({"application/wasm": {}}));
    api.send::<PolicyInfo>("put", "/api/v1/policies/{name}", "uploadPolicy", summary, &wasm);
    api.get::<NoQuery, Map<String, Value>>("/api/v1/openapi.json", "getDescription", "This description");
    api.get_text::<NoQuery>("/metrics", "getMetrics", "Metrics for Prometheus", "application/openmetrics-text");
}

fn reference(section: &str, name: &str) -> Value {
    json!({"$ref": format!("#/components/{section}/{name}")})
}

fn settings() -> SchemaSettings {
    let settings = SchemaSettings::draft2020_12().with_transform(RecursiveTransform(simplify));
    settings.with(|settings| settings.definitions_path = "/components/schemas".into())
}

/// Drops what only Rust's readers need, and makes an enum with documented variants a plain one.
fn simplify(schema: &mut Schema) {
    schema.remove("format");
    schema.remove("default");
    if let Some(Value::String(text)) = schema.get_mut("description") {
        *text = text.replace('\n', " ").replace("[`", "`").replace("`]", "`");
    }
    let variants = schema.get("oneOf").and_then(Value::as_array);
    if let Some(names) = variants.and_then(|all| all.iter().map(|one| one.get("const").cloned()).collect()) {
        schema.remove("oneOf");
        schema.insert("type".into(), "string".into());
        schema.insert("enum".into(), Value::Array(names));
    }
}

/// The schemas of a request. A policy may be given by its name alone, which `bodies.rs` expands before serde sees it.
fn request_schemas() -> Map<String, Value> {
    let mut generator = settings().into_generator();
    generator.subschema_for::<SwapRequest>();
    let mut schemas = generator.take_definitions(true);
    let choice = schemas.remove("PolicyChoice");
    schemas.insert("RequestedPolicy".into(), json!({"anyOf": [{"type": "string"}, choice, {"type": "null"}]}));
    for kind in ["bucketing", "reduction"] {
        schemas["SwapRequest"]["properties"][kind] = reference("schemas", "RequestedPolicy");
    }
    schemas
}

struct Description {
    answers: SchemaGenerator,
    paths: Value,
    parameters: Value,
}

impl Description {
    fn new() -> Self {
        let in_path = |name, description, schema| json!({"name": name, "in": "path", "required": true, "description": description, "schema": schema});
        let parameters = json!({
            "number": in_path("number", "The model's number.", json!({"type": "integer", "minimum": 0})),
            "name": in_path("name", "The policy's name.", json!({"type": "string"})),
        });
        Self { answers: settings().for_serialize().into_generator(), paths: json!({}), parameters }
    }

    fn get<Query: JsonSchema, Answer: JsonSchema>(&mut self, path: &str, id: &str, summary: &str) {
        let content = self.json::<Answer>();
        self.add::<Query>("get", path, id, summary, content);
    }

    fn get_text<Query: JsonSchema>(&mut self, path: &str, id: &str, summary: &str, media: &str) {
        self.add::<Query>("get", path, id, summary, json!({media: {"schema": {"type": "string"}}}));
    }

    fn send<Answer: JsonSchema>(&mut self, method: &str, path: &str, id: &str, summary: &str, body: &Value) {
        let content = self.json::<Answer>();
        self.add::<NoQuery>(method, path, id, summary, content);
        self.paths[path][method]["requestBody"] = json!({"required": true, "content": body});
    }

    fn json<Answer: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.answers.subschema_for::<Answer>()}})
    }

    fn add<Query: JsonSchema>(&mut self, method: &str, path: &str, id: &str, summary: &str, content: Value) {
        let in_path = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let mut parameters = Vec::from_iter(in_path.map(|name| reference("parameters", name)));
        let query = settings().into_generator().into_root_schema_for::<Query>();
        for (name, field) in query.get("properties").and_then(Value::as_object).into_iter().flatten() {
            let mut schema = field.clone();
            let description = schema.as_object_mut().unwrap().remove("description");
            // An optional key is left out of a query, and is never null.
            schema["type"] = field["type"].get(0).unwrap_or(&field["type"]).clone();
            self.parameters[name] = json!({"name": name, "in": "query", "description": description, "schema": schema});
            parameters.push(reference("parameters", name));
        }
        let responses =
            json!({"200": {"description": "OK", "content": content}, "default": reference("responses", "Refusal")});
        self.paths[path][method] =
            json!({"operationId": id, "summary": summary, "parameters": parameters, "responses": responses});
    }

    fn finish(mut self) -> Value {
        let refusal = json!({"description": "The request was refused.", "content": self.json::<ErrorBody>()});
        let mut schemas = self.answers.take_definitions(true);
        // Answers may gain fields, even where the same type refuses unknown ones in a request.
        for schema in schemas.values_mut().filter_map(Value::as_object_mut) {
            schema.remove("additionalProperties");
        }
        schemas.extend(request_schemas());
        let token = json!({"type": "http", "scheme": "bearer", "description": "The view token is good for GET only."});
        json!({
            "openapi": "3.1.0",
            "info": {"title": "bucketline", "version": "1", "description": ABOUT},
            "servers": [{"url": "../.."}],
            "security": [{"token": []}],
            "paths": self.paths,
            "components": {
                "securitySchemes": {"token": token},
                "parameters": self.parameters,
                "responses": {"Refusal": refusal},
                "schemas": schemas,
            },
        })
    }
}

#[test]
fn the_committed_description_is_that_of_the_types() {
    let mut api = Description::new();
    list_routes(&mut api);
    let generated = format!("{:#}\n", api.finish());
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/routes/openapi.json");
    if env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == generated,
        "openapi.json is stale: run `UPDATE_OPENAPI=1 cargo test --release --workspace --lib openapi`, and then `npm \
        run types` in web-ui"
    );
}
