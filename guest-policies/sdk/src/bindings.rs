//! The code that wit-bindgen derives from the contract.

wit_bindgen::generate!({
    path: "../../wit/1.0.0",
    world: "bucketing",
    pub_export_macro: true,
    export_macro_name: "export_world",
});
