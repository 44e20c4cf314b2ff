//! Who gets in.

use bucketline_dashboard::{Config, StartError};

use crate::support::{Client, EVENTS, TOKEN, VIEW_TOKEN, assert_refused, config, serve_one_model, start};

const ROUTES: [&str; 15] = [
    "/api/v1/models",
    "/api/v1/models/0/plan",
    "/api/v1/models/0/steps",
    "/api/v1/models/0/history",
    "/api/v1/models/0/summary",
    "/api/v1/models/0/norms",
    "/api/v1/models/0/status",
    "/api/v1/models/0/updates",
    "/api/v1/models/0/trace",
    EVENTS,
    "/api/v1/models/0/swaps",
    "/api/v1/models/0/log",
    "/api/v1/policies",
    "/api/v1/openapi.json",
    "/metrics",
];

#[test]
fn every_route_needs_the_token() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for route in ROUTES {
        for authorization in [None, Some("Bearer"), Some(TOKEN), Some("Basic full-token")] {
            let response = client.send("GET", route, authorization).unwrap();
            assert_eq!(response.headers()["www-authenticate"], "Bearer");
            assert_refused(response, 401, "no token");
        }
        for token in ["full-toke", "full-token2", "FULL-TOKEN"] {
            assert_refused(client.send_as(token, "GET", route), 401, "wrong token");
        }
        assert_eq!(client.send("GET", route, Some("bearer full-token")).unwrap().status(), 200);
    }
}

#[test]
fn the_view_token_only_reads() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for route in ROUTES {
        assert_eq!(client.send_as(VIEW_TOKEN, "GET", route).status(), 200);
        assert_refused(client.send_as(VIEW_TOKEN, "DELETE", route), 403, "only read");
    }
}

#[test]
fn without_a_token_each_dashboard_makes_its_own() {
    let [first, second] = [(); 2].map(|()| start(Config { token: None, ..config() }).unwrap());
    let url = first.url();
    let (_, token) = url.split_once("#token=").unwrap();
    assert_eq!(token.len(), 32);
    assert_eq!(Client::of(&first).send_as(token, "GET", ROUTES[0]).status(), 200);
    assert_eq!(Client::of(&second).send_as(token, "GET", ROUTES[0]).status(), 401);
}

#[test]
fn a_token_with_punctuation_is_escaped_in_the_url_and_works() {
    let token = "a b+c&d#e%=-_.";
    let dashboard = start(Config { token: Some(token.into()), ..config() }).unwrap();
    let client = Client::of(&dashboard);
    assert_eq!(dashboard.url(), format!("http://{}/#token=a%20b%2Bc%26d%23e%25%3D-_%2E", client.address));
    assert_eq!(client.send_as(token, "GET", ROUTES[0]).status(), 200);
}

fn errors_as_token_and_as_view_token(token: &str) -> [StartError; 2] {
    [Config { token: Some(token.into()), ..config() }, Config { view_token: Some(token.into()), ..config() }]
        .map(|config| start(config).err().unwrap())
}

#[test]
fn an_empty_token_is_refused() {
    assert!(matches!(
        errors_as_token_and_as_view_token(""),
        [StartError::EmptyToken { which: "token" }, StartError::EmptyToken { which: "view token" }]
    ));
}

#[test]
fn an_unsendable_token_is_refused_without_being_repeated() {
    for token in ["secret\n", "sec\0ret", " secret", "secret ", "secret\u{e9}"] {
        for error in errors_as_token_and_as_view_token(token) {
            assert!(matches!(error, StartError::UnsendableToken { .. }), "{token:?}");
            assert!(!format!("{error} {error:?}").contains("secret"));
        }
    }
}

#[test]
fn the_same_token_for_both_is_refused() {
    let outcome = start(Config { view_token: Some(TOKEN.into()), ..config() });
    assert!(matches!(outcome, Err(StartError::SameTokens)));
}
