import { useRef } from "preact/hooks";

import { Icon } from "../shell/Icon";
import { useFileDrop } from "../useFileDrop";

/** Takes each file that is chosen, or dropped anywhere on the page. */
export function DropZone({ onFile }: { onFile: (file: File) => void }) {
  const zoneRef = useRef<HTMLLabelElement>(null);
  const isDragging = useFileDrop(document, (files) => {
    zoneRef.current?.scrollIntoView({ block: "start" });
    for (const file of files) onFile(file);
  });

  const onChange = ({ currentTarget }: { currentTarget: HTMLInputElement }) => {
    for (const file of currentTarget.files ?? []) onFile(file);
    // So that the same file can be chosen again, once it is rebuilt.
    currentTarget.value = "";
  };
  return (
    <label ref={zoneRef} class={isDragging ? "drop-zone dragging" : "drop-zone"}>
      <Icon name="upload" />
      Drop a policy's .wasm file, or choose one
      <input type="file" accept=".wasm" onChange={onChange} />
    </label>
  );
}
