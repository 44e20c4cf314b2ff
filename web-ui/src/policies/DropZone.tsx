import { useEffect, useState } from "preact/hooks";

import { Icon } from "../shell/Icon";

const hasFiles = (event: DragEvent) => event.dataTransfer?.types.includes("Files") === true;

/** Takes a file that is chosen, or dropped anywhere on the page: a near miss would make the browser leave it. */
export function DropZone({ disabled, onFile }: { disabled: boolean; onFile: (file: File) => void }) {
  const [isDragging, setDragging] = useState(false);

  useEffect(() => {
    const onDrag = (event: DragEvent) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      setDragging(event.type === "dragover");
      const file = event.dataTransfer?.files[0];
      if (event.type !== "drop" || file === undefined || disabled) return;
      document.getElementById("drop-zone")?.scrollIntoView({ block: "center" });
      onFile(file);
    };
    const types = ["dragover", "dragleave", "drop"] as const;
    for (const type of types) addEventListener(type, onDrag);
    return () => types.forEach((type) => removeEventListener(type, onDrag));
  }, [disabled, onFile]);

  const onChange = ({ currentTarget }: { currentTarget: HTMLInputElement }) => {
    const file = currentTarget.files?.[0];
    if (file !== undefined) onFile(file);
    // So that the same file can be chosen again, once it is rebuilt.
    currentTarget.value = "";
  };
  return (
    <label id="drop-zone" class={isDragging ? "drop-zone dragging" : "drop-zone"}>
      <Icon name="upload" />
      Drop a policy's .wasm file, or choose one
      <input type="file" accept=".wasm" disabled={disabled} onChange={onChange} />
    </label>
  );
}
