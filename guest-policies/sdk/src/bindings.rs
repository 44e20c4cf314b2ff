//! The code that wit-bindgen derives from the contract.
//!
//! Each exported interface has a module and a macro of its own, from which the worlds are put together. The linker
//! drops the imports that a policy does not use.

pub mod base {
    wit_bindgen::generate!({
        path: "../../wit/1.1.0",
        inline: "package bucketline:sdk-base;
            world base {
                import bucketline:policy/log@1.1.0;
                import bucketline:policy/plans@1.1.0;
                import bucketline:policy/recipes@1.1.0;
                import bucketline:policy/chunks@1.1.0;
                export bucketline:policy/configuration@1.1.0;
            }",
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_configuration",
    });
}

pub mod planning {
    wit_bindgen::generate!({
        path: "../../wit/1.1.0",
        inline: "package bucketline:sdk-planning; world planning { export bucketline:policy/planner@1.1.0; }",
        with: {
            "bucketline:policy/facts@1.1.0": crate::bindings::base::bucketline::policy::facts,
            "bucketline:policy/plans@1.1.0": crate::bindings::base::bucketline::policy::plans,
        },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_planner",
    });
}

pub mod reducing {
    wit_bindgen::generate!({
        path: "../../wit/1.1.0",
        inline: "package bucketline:sdk-reducing; world reducing { export bucketline:policy/reducer@1.1.0; }",
        with: {
            "bucketline:policy/facts@1.1.0": crate::bindings::base::bucketline::policy::facts,
            "bucketline:policy/recipes@1.1.0": crate::bindings::base::bucketline::policy::recipes,
        },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_reducer",
    });
}

pub mod coding {
    wit_bindgen::generate!({
        path: "../../wit/1.1.0",
        inline: "package bucketline:sdk-coding; world coding { export bucketline:policy/codec@1.1.0; }",
        with: { "bucketline:policy/chunks@1.1.0": crate::bindings::base::bucketline::policy::chunks },
        generate_all,
        pub_export_macro: true,
        export_macro_name: "export_codec",
    });
}
