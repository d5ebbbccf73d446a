// Grafana's own types, joined into one for a whole dashboard. scripts/tools turns it into a JSON Schema.
import * as grafana from '@grafana/schema';
import * as stat from '@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen';
import * as table from '@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen';
import * as series from '@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen';

export interface StatPanel extends Omit<grafana.Panel, 'options'> {
  type: 'stat';
  options: stat.Options;
}

export interface TablePanel extends Omit<grafana.Panel, 'options'> {
  type: 'table';
  options: table.Options;
}

export interface SeriesPanel extends Omit<grafana.Panel, 'options' | 'fieldConfig'> {
  type: 'timeseries';
  options: series.Options;
  fieldConfig: {
    defaults: Omit<grafana.FieldConfig, 'custom'> & { custom: series.FieldConfig };
    overrides: grafana.FieldConfigSource['overrides'];
  };
}

// The package leaves out the fields that a data source adds to an annotation.
export interface PrometheusAnnotation extends grafana.AnnotationQuery {
  expr: string;
  step: string;
  tagKeys: string;
  titleFormat: string;
}

export interface WholeDashboard extends Omit<grafana.Dashboard, 'panels' | 'annotations'> {
  panels: Array<grafana.RowPanel | StatPanel | TablePanel | SeriesPanel>;
  annotations: { list?: PrometheusAnnotation[] };
}
