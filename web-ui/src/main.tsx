import "uplot/dist/uPlot.min.css";
import "./styles/theme.css";
import "./styles/controls.css";
import "./styles/page.css";
import "./styles/overview.css";
import "./styles/waterfall.css";
import "./styles/table.css";
import "./styles/policies.css";

import { render } from "preact";

import { App } from "./shell/App";

render(<App />, document.body);
